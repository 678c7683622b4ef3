"""Where cases run: in this process, or in one or more workers."""

import faulthandler
import functools
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.errors import OutOfTime, UsageError
from kvcheck.levels import option_names, with_only
from kvcheck.protocols.client import PATIENCE
from kvcheck.protocols.declarations import AnyTarget, declared, version_of
from kvcheck.protocols.setup import suited
from kvcheck.registry.choice import TargetChoice, as_target
from kvcheck.workers.messages import AskFiles, AskOptions, AskVersion, Job, Run, WriteReproducer
from kvcheck.workers.process import Worker

TIMEOUT = 60.0
_LONGEST = 1_000_000
_AHEAD = 8
"""How many cases are queued for each further worker, so that a long one leaves none idle."""


class Pool:
    """Use it in a `with` block, which ends its workers. A target that says `isolated = True` always gets one."""

    def __init__(
        self,
        target: AnyTarget | TargetChoice,
        *,
        jobs: int = 1,
        timeout: float = TIMEOUT,
        isolate: bool = False,
    ) -> None:
        if not 0 < timeout <= _LONGEST:
            raise UsageError(f"the time-out must be more than 0 and at most {_LONGEST:,} seconds, not {timeout}")
        self.target, self.timeout = as_target(target), timeout
        self._elsewhere = isinstance(target, TargetChoice) and target.python is not None
        self._workers: list[Worker] = []
        if isolate or jobs > 1 or self._elsewhere or declared(self.target).isolated:
            if not isinstance(target, TargetChoice):
                raise UsageError("to run in worker processes, a target must be named as 'module:attribute'")
            self._workers = [Worker(target, timeout) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._outcomes: dict[str, Outcome] = {}
        self._threads = ThreadPoolExecutor(jobs)
        self._deadline = math.inf
        self._alarms: list[threading.Timer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stop_at(self, deadline: float) -> None:
        """From that time of `time.monotonic` on, every job raises `OutOfTime`, even one that is under way."""
        self._deadline = deadline
        seconds = min(self.time_left(), threading.TIMEOUT_MAX)
        self._alarms = [threading.Timer(seconds, worker.stop) for worker in self._workers]
        for alarm in self._alarms:
            alarm.start()

    def time_left(self) -> float:
        """Raises `OutOfTime` if there is none."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return seconds

    def close(self) -> None:
        for alarm in self._alarms:
            alarm.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    @functools.cached_property
    def version(self) -> str:
        return str(self._do(AskVersion())) if self._elsewhere else version_of(self.target)

    def within_reach(self, case: Case) -> Case:
        """Without the options that the target does not have. Another environment has a release of its own."""
        return with_only(case, self._do(AskOptions(case)) if self._elsewhere else option_names(self.target, case))

    def files(self) -> list[str]:
        """Those that a worker has loaded by now."""
        return list(self._do(AskFiles()))

    def run(self, case: Case, *, explain: bool = False) -> Outcome:
        outcome: Outcome = self._do(Run(suited(case, self.target), explain=explain))[1]
        return outcome

    def write_reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        """Returns the command to run there."""
        reply = self._do(WriteReproducer(case, outcome, folder.absolute()))
        if not isinstance(reply, str):
            raise UsageError("the target failed as it wrote the program")
        return reply

    def explained(self, case: Case, outcome: Outcome) -> Outcome:
        """Wrong logits once more, with an explanation."""
        if outcome.failure is None or outcome.failure.kind is not WRONG_LOGITS:
            return outcome
        again = self.run(case, explain=True)
        return again if again.failure else outcome

    def run_once(self, case: Case, attempt: int = 0) -> Outcome:
        """Remembers the outcome of each attempt."""
        if (key := repr((suited(case, self.target), attempt))) not in self._outcomes:
            self._outcomes[key] = self.run(case)
        return self._outcomes[key]

    def run_all(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, Outcome]]:
        """In order, whatever the number of workers."""
        if not self._workers:
            yield from map(self._do, jobs)
            return
        ahead: deque[Future[tuple[Any, Outcome]]] = deque()
        try:
            for job in jobs:
                ahead.append(self._threads.submit(self._do, job))
                if len(ahead) > _AHEAD * (len(self._workers) - 1):
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)
        finally:
            for future in ahead:
                future.cancel()

    def _do(self, job: Job) -> Any:
        self.time_left()
        if not self._workers:
            return _set_isolated_True_on_the_target_to_make_a_finding_of_this(job, self)
        worker = self._idle.get()
        try:
            return worker.run(job)
        finally:
            self._idle.put(worker)


def _set_isolated_True_on_the_target_to_make_a_finding_of_this(job: Job, pool: Pool) -> Any:
    """Runs a job in this process. After a segfault only the stack can be printed, so the name gives the advice."""

    def watch_the_time(event: object) -> None:
        pool.time_left()

    timeout = pool.timeout
    advice = f"kvcheck: a case has run for {timeout:g} s. With `isolated = True` on the target, a hang is a finding.\n"
    if sys.__stderr__ and not faulthandler.is_enabled():
        faulthandler.enable(sys.__stderr__)
    reminder = threading.Timer(timeout, sys.stderr.write, [advice])
    reminder.start()
    usual = PATIENCE.set(timeout)
    try:
        return job(pool.target, watch_the_time)
    finally:
        reminder.cancel()
        PATIENCE.reset(usual)
