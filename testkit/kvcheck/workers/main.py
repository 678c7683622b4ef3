"""The worker process. It reads jobs from stdin, and answers each.

Where there is `fork`, a child does the work and is replaced after a crash, which saves starting Python again for each
attempt at shrinking one. The child makes the target, since neither CUDA nor threads survive a fork.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import sys
from typing import IO

from kvcheck.checking.guard import Aside
from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.models.plugins import import_plugins
from kvcheck.workers.messages import Died, Event, Setup, received, send, track
from kvengine import EngineError


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the engine prints must stay out of the replies
    setup: Setup = pickle.loads(bytes.fromhex(sys.argv[1]))  # not from stdin, whose buffer each child would inherit
    if sys.platform == "win32":
        _serve(setup, replies)
        return

    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setup.choice.prepare()
    with contextlib.suppress(BrokenPipeError):  # the harness has gone
        while child := os.fork():
            send(replies, Died(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        _serve(setup, replies)


def _serve(setup: Setup, replies: IO[bytes]) -> None:
    import_plugins()
    make_target = functools.cache(setup.choice.make)
    for job in received(sys.stdin.buffer):
        with setup.log.open("wb", buffering=0) as file:
            try:
                with as_usage_errors():
                    reply = job(make_target(), _Journal(file, setup.timeout))
            except (UsageError, EngineError, OSError) as error:
                reply = UsageError(str(error))
            faulthandler.cancel_dump_traceback_later()
        send(replies, reply)


class _Journal:
    """Writes each event down, and gives the target the time-out anew."""

    def __init__(self, file: IO[bytes], timeout: float) -> None:
        self._file, self._timeout = file, timeout
        self._asides: list[Aside] = []

    def __call__(self, event: Event) -> None:
        send(self._file, event)
        track(self._asides, event)
        if self._asides[-1:] == [Aside(None)]:
            faulthandler.cancel_dump_traceback_later()
        else:  # the watchdog is a C thread: it ends a call that never returns to Python, even if the harness is gone
            faulthandler.dump_traceback_later(self._timeout, exit=True)


if __name__ == "__main__":
    main()
