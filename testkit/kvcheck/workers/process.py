"""Running cases in another process, so that an abort or a hang is a failure like any other."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.checks.returns import CRASH
from kvcheck.errors import OutOfTime, UsageError
from kvcheck.process_groups import end_group, kill_group, start_group
from kvcheck.registry.choice import TargetChoice
from kvcheck.registry.entry_points import package_of
from kvcheck.workers import guest
from kvcheck.workers.messages import Exited, Job, Setup, received, send
from kvcheck.workers.post_mortem import blamed, post_mortem

# One thread each, since jobs are the parallelism; and no debugger attached to every abort.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GGML_NO_BACKTRACE"), "1")


def _is_a_controls(ran: object, outcome: Outcome) -> bool:
    """Whether the failure is the one that was planted, and so must not take the place of a crash."""
    is_control = isinstance(ran, Case) and ran.control is not None
    return is_control and outcome.failure is not None and outcome.failure.kind is not CRASH


class Worker:
    def __init__(self, choice: TargetChoice, timeout: float) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kvcheck-", ignore_cleanup_errors=True)
        self._setup = Setup(choice, Path(self._folder.name, "steps"), timeout)
        self._stderr = Path(self._folder.name, "stderr")
        self._closed = False
        self._fresh = True
        self._process = self._start()

    def run(self, job: Job) -> Any:
        """What the job returns; or, if the process dies, the case and its outcome."""
        was_fresh, reply = self._fresh, self._attempt(job)
        if self._fresh and not was_fresh and (failure := reply[1].failure) and failure.kind is CRASH:
            # An earlier case may have corrupted the process, so this one is blamed only if it does it alone.
            again = self._attempt(job)
            if isinstance(again, tuple) and (not again[1].failure or _is_a_controls(*again)):
                return reply[0], replace(reply[1], failure=replace(failure, flaky=True), instead=None)
            reply = again
        return (reply[0], blamed(reply[1])) if self._fresh else reply

    def stop(self) -> None:
        """From any thread. The job that is under way raises `OutOfTime`."""
        self._closed = True
        kill_group(self._process)

    def close(self) -> None:
        self._closed = True
        end_group(self._process)
        self._folder.cleanup()

    def _attempt(self, job: Job) -> Any:
        if self._process.poll() is not None and not self._closed:
            end_group(self._process)
            self._process = self._start()
        assert self._process.stdin
        assert self._process.stdout
        self._stderr.write_bytes(b"")
        self._setup.log.write_bytes(b"")
        with contextlib.suppress(OSError):  # if it has died, reading its reply will tell
            send(self._process.stdin, job)
        reply = next(received(self._process.stdout), None) or Exited(self._process.wait())
        if self._closed:
            raise OutOfTime
        self._fresh = isinstance(reply, Exited)
        if isinstance(reply, UsageError):
            raise reply
        if not isinstance(reply, Exited):
            return reply
        stderr = self._stderr.read_text(encoding="utf-8", errors="replace")[-4000:].strip()
        with self._setup.log.open("rb") as journal:
            return post_mortem(received(journal), reply.status, stderr, self._setup.timeout)

    def _start(self) -> subprocess.Popen[bytes]:
        choice, command = self._setup.choice, [sys.executable, "-P", "-m", "kvcheck.workers.main"]
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        if choice.python:  # our path would put our engine ahead of that environment's
            lent = [package_of(choice.reference)] if choice.is_lent else []
            command, path = guest.command(choice.python, lent), ""
        with self._stderr.open("ab") as stderr:
            return start_group(
                [*command, pickle.dumps(self._setup).hex()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, **_ENVIRONMENT, "TMPDIR": self._folder.name, "PYTHONPATH": path},
            )
