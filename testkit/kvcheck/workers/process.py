"""Running cases in another process, so that an abort or a hang is a failure like any other."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Failure, Kind, Outcome, Status, Step, Tally
from kvcheck.errors import UsageError
from kvcheck.targets.choice import TargetChoice
from kvcheck.workers.messages import Died, Job, Setup, received, send

# One thread each, since jobs are the parallelism; and no debugger attached to every abort.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GGML_NO_BACKTRACE"), "1")


class Worker:
    def __init__(self, choice: TargetChoice, timeout: float) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kvcheck-", ignore_cleanup_errors=True)
        self._setup = Setup(choice, Path(self._folder.name, "steps"), timeout)
        self._stderr = Path(self._folder.name, "stderr")
        self._closed = False
        self._fresh = True
        self._process = self._start()

    def run(self, job: Job) -> tuple[Case, Outcome]:
        was_fresh, (case, outcome) = self._fresh, self._attempt(job)
        if self._fresh and not was_fresh and outcome.failure and outcome.failure.kind is Kind.CRASH:
            # An earlier case may have corrupted the process, so this one is blamed only if it does it alone.
            case, outcome = self._attempt(job)
            if not outcome.failure:
                outcome = Outcome(unsupported="the worker crashed, but not again: an earlier case corrupted its memory")
        return case, outcome

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._folder.cleanup()

    def _attempt(self, job: Job) -> tuple[Case, Outcome]:
        if self._process.poll() is not None and not self._closed:
            self._stop()
            self._process = self._start()
        assert self._process.stdin
        assert self._process.stdout
        self._stderr.write_bytes(b"")
        self._setup.log.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # if it has died, reading its reply will tell
            send(self._process.stdin, job)
        reply = next(received(self._process.stdout), None) or Died(self._process.wait())
        self._fresh = isinstance(reply, Died)
        if isinstance(reply, UsageError):
            raise reply
        return self._post_mortem(reply.status) if isinstance(reply, Died) else reply

    def _start(self) -> subprocess.Popen[bytes]:
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        with self._stderr.open("ab") as stderr:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "kvcheck.workers.main", pickle.dumps(self._setup).hex()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, **_ENVIRONMENT, "TMPDIR": self._folder.name, "PYTHONPATH": path},
                # Ctrl-C is for the harness, and must not look like a crash. Each system ignores the other's way.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def _stop(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and waits

    def _post_mortem(self, status: int) -> tuple[Case, Outcome]:
        stderr = self._stderr.read_text(encoding="utf-8", errors="replace")[-4000:].strip()
        self._setup.log.touch()
        with self._setup.log.open("rb") as log:
            case, *events = list(received(log)) or [None]
        if case is None:
            raise UsageError(f"the worker process ended before it ran anything:\n{stderr}")
        # Each step is logged as failed before it is sent, and again once it has been judged.
        steps: list[Step] = [*(step for step in events[:-1] if step.status is not Status.FAILED), *events[-1:]]
        if "Timeout (" in stderr:
            failure = Failure(Kind.HANG, f"no answer within {self._setup.timeout:g} s", stderr)
        else:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            last_words = f": {stderr.splitlines()[-1]}" if stderr else ""
            failure = Failure(Kind.CRASH, f"the process {how}{last_words}", stderr)
        n_ops = sum(step.status is not Status.NOT_SENT for step in steps)
        return case, Outcome(tuple(steps), failure, Tally(n_ops=n_ops))
