"""Running cases in another process, so that an abort or a hang is a failure like any other."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from kvcheck.cases.outcome import Failure, Kind, Outcome, Status, Step, Tally
from kvcheck.errors import UsageError
from kvcheck.fuzz.wire import Request, outcome_from_json, step_from_json
from kvcheck.targets.choice import TargetChoice

# One thread each, since jobs are the parallelism; and no debugger attached to every abort.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GGML_NO_BACKTRACE"), "1")


class Worker:
    def __init__(self, choice: TargetChoice, timeout: float) -> None:
        self._choice = choice
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory(prefix="kvcheck-", ignore_cleanup_errors=True)
        self._log, self._stderr = Path(self._folder.name, "steps"), Path(self._folder.name, "stderr")
        self._closed = False
        self._fresh = True
        self._process = self._start()

    def run(self, request: Request) -> Outcome:
        was_fresh, outcome = self._fresh, self._attempt(request)
        if self._fresh and not was_fresh and outcome.failure and outcome.failure.kind is Kind.CRASH:
            # An earlier case may have corrupted the process, so this one is blamed only if it does it alone.
            outcome = self._attempt(request)
            if not outcome.failure:
                return Outcome(unsupported="the worker crashed, but not again: an earlier case corrupted its memory")
        return outcome

    def _attempt(self, request: Request) -> Outcome:
        if self._process.poll() is not None and not self._closed:
            self._stop()
            self._process = self._start()
        assert self._process.stdout is not None
        self._stderr.write_bytes(b"")
        self._log.unlink(missing_ok=True)
        _send(self._process, request)
        reply = json.loads(self._process.stdout.readline() or "null") or {"died": self._process.wait()}
        self._fresh = "died" in reply
        if "usage" in reply:
            raise UsageError(reply["usage"]["message"])
        return outcome_from_json(reply["outcome"]) if "outcome" in reply else self._post_mortem(reply["died"])

    def close(self) -> None:
        self._closed = True
        self._stop()
        self._folder.cleanup()

    def _start(self) -> subprocess.Popen[str]:
        target = dataclasses.asdict(self._choice)
        setup = {"target": target, "log": str(self._log), "timeout": self._timeout, "path": sys.path}
        with self._stderr.open("ab") as stderr:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "kvcheck.fuzz.serve", json.dumps(setup)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                encoding="utf-8",
                env={**os.environ, **_ENVIRONMENT, "TMPDIR": self._folder.name},
                start_new_session=True,  # Ctrl-C is for the harness, and must not look like a crash
            )

    def _stop(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and waits

    def _post_mortem(self, status: int) -> Outcome:
        stderr = self._stderr.read_text(encoding="utf-8", errors="replace")[-4000:].strip()
        if not self._log.exists():
            raise UsageError(f"the worker process ended before it ran anything:\n{stderr}")
        steps: list[Step] = []
        for line in self._log.read_text(encoding="utf-8").splitlines():
            if steps and steps[-1].status is Status.FAILED:
                steps.pop()  # this line is the same step, now judged
            steps.append(step_from_json(json.loads(line)))
        if "Timeout (" in stderr:
            failure = Failure(Kind.HANG, f"no answer within {self._timeout:g} s", stderr)
        else:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            last_words = f": {stderr.splitlines()[-1]}" if stderr else ""
            failure = Failure(Kind.CRASH, f"the process {how}{last_words}", stderr)
        return Outcome(tuple(steps), failure, Tally(n_ops=sum(step.status is not Status.NOT_SENT for step in steps)))


def _send(process: subprocess.Popen[str], message: object) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # if it has died, reading its reply will tell
        process.stdin.write(json.dumps(message) + "\n")
        process.stdin.flush()
