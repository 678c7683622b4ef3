"""A process with all that it starts, apart from the terminal: Ctrl-C is for kvcheck, and must not look like a crash."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


def start_group(command: str | Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        return subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
    return subprocess.Popen(command, start_new_session=True, **options)


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def end_group(process: subprocess.Popen[bytes]) -> None:
    kill_group(process)
    with contextlib.suppress(OSError), process:
        pass  # leaving the block closes the pipes and waits
