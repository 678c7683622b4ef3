"""Running a reproducer, to see whether it shows the fault that it was written for."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvcheck.api_key import redacted
from kvcheck.cases.outcome import Failure
from kvcheck.checks.returns import CRASH, HANG
from kvcheck.process_groups import end_group, start_group

TO_START = 30
"""Seconds, to compile the program or to import an engine."""


def doubt_about(command: str, folder: Path, failure: Failure, timeout: float) -> str | None:
    """None if the program shows the fault. Otherwise, what it does instead."""
    status, output = _run(command, folder, timeout)
    if status is None:
        return None if failure.kind is HANG else "it did not end in time"
    if status == 0:
        return "it passes"
    if any(sign in output for sign in failure.kind.signs(failure)) or (failure.kind is CRASH and not 0 < status <= 128):
        return None
    return f"it ends with status {status} in another way: {next(reversed(output.strip().splitlines()), '')[:200]}"


def passes(command: str, folder: Path, timeout: float) -> bool:
    return _run(command, folder, timeout)[0] == 0


def _run(command: str, folder: Path, timeout: float) -> tuple[int | None, str]:
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", "")))  # `python` is this one
    environment = {**os.environ, "PATH": path, "GGML_NO_BACKTRACE": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = start_group(
            command, shell=True, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            end_group(process)
        output.seek(0)
        return status, redacted(output.read())
