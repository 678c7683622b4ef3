"""Where cases run: in this process, or in one or more workers."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Kind, Outcome
from kvcheck.errors import UsageError
from kvcheck.fuzz.maker import CaseMaker
from kvcheck.fuzz.run import run_case
from kvcheck.fuzz.wire import Request, case_request, draw_request
from kvcheck.fuzz.worker import Worker
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target

TIMEOUT = 60.0
_AHEAD = 8
"""How many cases are queued for each further worker, so that a long one leaves none idle."""


class Runner:
    """Use it in a `with` block, which ends its workers. A target that says `isolated = True` always gets one."""

    def __init__(self, target: Target | TargetChoice, *, jobs: int = 1, timeout: float = TIMEOUT) -> None:
        if not isinstance(target, Target | TargetChoice):
            raise UsageError(f"{target!r} is not a target: it needs name, capabilities and open")
        self.target = target.make() if isinstance(target, TargetChoice) else target
        self._workers: list[Worker] = []
        if jobs > 1 or getattr(self.target, "isolated", False):
            if not isinstance(target, TargetChoice):
                raise UsageError("to run in worker processes, a target must be named as 'module:attribute'")
            self._workers = [Worker(target, timeout) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._outcomes: dict[str, Outcome] = {}
        self._threads = ThreadPoolExecutor(jobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def run(self, case: Case, *, explain: bool = False) -> Outcome:
        if not self._workers:
            return run_case(self.target, case, explain=explain)
        return self._ask(case_request(case, explain=explain))

    def explained(self, case: Case, outcome: Outcome) -> Outcome:
        """Wrong logits once more, with an explanation."""
        if outcome.failure is None or outcome.failure.kind is not Kind.WRONG_LOGITS:
            return outcome
        again = self.run(case, explain=True)
        return again if again.failure else outcome

    def run_once(self, case: Case) -> Outcome:
        """Remembers the outcome."""
        if repr(case) not in self._outcomes:
            self._outcomes[repr(case)] = self.run(case)
        return self._outcomes[repr(case)]

    def run_drawn(self, make: CaseMaker, entropies: Iterable[bytes]) -> Iterator[tuple[bytes, Outcome]]:
        """In order, whatever the number of jobs. Workers make their own cases, since that builds a model."""
        if not self._workers:
            yield from ((entropy, self.run(make(entropy))) for entropy in entropies)
            return
        ahead: deque[tuple[bytes, Future[Outcome]]] = deque()
        for entropy in entropies:
            ahead.append((entropy, self._threads.submit(self._ask, draw_request(make, entropy))))
            if len(ahead) > _AHEAD * (len(self._workers) - 1):
                yield ahead[0][0], ahead.popleft()[1].result()
        for entropy, future in ahead:
            yield entropy, future.result()

    def _ask(self, request: Request) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.run(request)
        finally:
            self._idle.put(worker)
