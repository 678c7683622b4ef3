"""The worker process. It reads jobs from stdin, and answers each.

Where there is `fork`, a child does the work and is replaced after a crash, which saves starting Python again for each
attempt at shrinking one. The child makes the target, since neither CUDA nor threads survive a fork.
"""

import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import sys
import threading
import time
from typing import IO

from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.models.plugins import import_plugins
from kvcheck.protocols.client import PATIENCE
from kvcheck.running.guard import Aside
from kvcheck.workers.messages import Event, Exited, Setup, received, send, track
from kvengine import EngineError

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the engine prints must stay out of the replies
    setup: Setup = pickle.loads(bytes.fromhex(sys.argv[1]))  # not from stdin, whose buffer each child would inherit
    if sys.platform == "win32":
        _serve(setup, replies)
        return

    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setup.choice.before_fork()
    gc.freeze()  # so that no collection goes through all that has been imported
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with contextlib.suppress(BrokenPipeError):  # the harness has gone
        while child := os.fork():
            send(replies, Exited(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        _serve(setup, replies)


def _serve(setup: Setup, replies: IO[bytes]) -> None:
    watchdog = _Watchdog(setup.timeout)
    PATIENCE.set(setup.timeout)
    import_plugins()
    make_target = functools.cache(setup.choice.make)
    for job in received(sys.stdin.buffer):
        with setup.log.open("wb", buffering=0) as journal:

            def log(event: Event, journal: IO[bytes] = journal) -> None:
                send(journal, event)
                watchdog.note(event)

            try:
                with as_usage_errors():
                    reply = job(make_target(), log)
            except (UsageError, EngineError, OSError) as error:
                reply = UsageError(str(error))
        watchdog.in_job = False
        send(replies, reply)


class _Watchdog:
    """Ends the process once the target has had a whole time-out since the last event.

    The timer is faulthandler's, a C thread, so it ends a call that never returns to Python even if the harness is
    gone. Setting it is too slow for every event, so a thread does that now and then.
    """

    def __init__(self, timeout: float) -> None:
        self.in_job = False
        self._timeout, self._stirred = timeout, False
        self._asides: list[Aside] = []
        threading.Thread(target=self._keep_back, daemon=True).start()

    def note(self, event: Event) -> None:
        self.in_job = self._stirred = True
        track(self._asides, event)

    def _keep_back(self) -> None:
        while True:
            if self._stirred or not self.in_job or self._asides[-1:] == [Aside(None)]:
                self._stirred = False
                faulthandler.dump_traceback_later(self._timeout * 1.1, exit=True)
            time.sleep(self._timeout / 10)


if __name__ == "__main__":
    main()
