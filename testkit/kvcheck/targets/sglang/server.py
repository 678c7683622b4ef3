"""An SGLang scheduler, a turn of its event loop at a time. Each has a process, since it keeps much in globals."""

import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kvcheck import Declined, Died, Query, Stuck, Update
from kvcheck.ext import PATIENCE
from kvcheck.targets.sglang.host import is_the_hosts, load
from kvcheck.targets.sglang.mending import mend_windows
from kvcheck.targets.sglang.stepping import TURNS_TO_REST, Stepping


class NotStarted(Exception):
    """SGLang does not take the model or the arguments."""


class CannotRun(Exception):
    """It has come to something that needs a card."""


class SglangServer:
    def __init__(self, folder: str, unmended: str | None, **setup: Any) -> None:
        """It runs in that folder. `unmended` is None without a window. The other keywords are those of `Stepping`."""
        load()
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._orders: list[tuple[str, Any]] = []
        self._held: list[Update] = []
        self._counts: Counter[str] = Counter()
        self._line, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._line.close()
            _serve(theirs, folder, self._scratch.name, setup, unmended)
        theirs.close()
        try:
            self._receive()
        except BaseException:
            self.close()
            raise

    def send(self, query: Query) -> None:
        self._orders.append(("send", query))

    def abort(self, id: str) -> None:
        self._orders.append(("abort", id))

    def reset(self) -> None:
        """SGLang declines unless it is idle."""
        before = self._counts["resets"]
        for _ in range(TURNS_TO_REST):
            self._orders.append(("reset", None))
            self._held = list(self.step())
            if self._counts["resets"] > before:
                return
        raise Declined("it is not idle")

    def step(self) -> Sequence[Update]:
        self._line.send(self._orders)
        held, self._orders, self._held = self._held, [], []
        return [*held, *self._receive()]

    def counts(self) -> Mapping[str, int]:
        return {name: count for name, count in self._counts.items() if count and name != "resets"}

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._pid = 0
        self._line.close()
        self._scratch.cleanup()

    def _receive(self) -> list[Update]:
        if not self._line.poll(PATIENCE.get()):
            raise Stuck(f"a turn of the scheduler did not end in {PATIENCE.get():g} s")
        try:
            reply = self._line.recv()
        except (EOFError, ConnectionError):
            status, self._pid = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]), 0
            log = Path(self._scratch.name, "log").read_text(encoding="utf-8", errors="replace")
            raise Died(f"the scheduler ended with status {status}", log) from None
        if isinstance(reply, BaseException):
            raise reply
        updates, self._counts = reply
        return list(updates)


def _serve(line: Connection, folder: str, scratch: str, setup: Mapping[str, Any], unmended: str | None) -> None:
    """It never returns. An exception in the loop ends SGLang's own server too."""
    stepping = None
    try:
        from sglang.srt.managers.scheduler import kill_itself_when_parent_died

        kill_itself_when_parent_died()
        gc.freeze()  # SGLang collects often, and would copy every page
        log = os.open(Path(scratch, "log"), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder)
        warnings.simplefilter("ignore")  # the interpreter warns of each NaN that a kernel goes on to mask
        if unmended:
            mend_windows(but=unmended)
        stepping = Stepping(line, scratch, **setup)
        stepping.run()
    except BaseException as error:
        words = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        reply: BaseException = Died(f"the scheduler raised {words}", traceback.format_exc())
        if is_the_hosts(error):
            reply = CannotRun(words, traceback.format_exc())
        elif stepping is None:
            reply = NotStarted(words, traceback.format_exc())
        line.send(reply)
    finally:
        os._exit(1)
