"""The worker process: each line of stdin holds a case, or the bytes to draw one from. It answers with the outcome.

It logs each step to a file as it goes, so that a crash can be placed. Where there is `fork`, a child does the work
and is replaced after a crash, which saves starting Python again for each attempt at shrinking one.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from kvcheck.cases.outcome import Step
from kvcheck.errors import UsageError
from kvcheck.fuzz.run import run_case
from kvcheck.fuzz.wire import outcome_to_json, requested_case, step_to_json
from kvcheck.models.plugins import import_plugins
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target

_INPUT_CLOSED = 77


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever the engine prints must stay out of the replies
    setup = json.loads(sys.argv[1])  # not from stdin, whose buffer each child would inherit
    sys.path[:] = setup["path"]
    import_plugins()
    target = TargetChoice(**setup["target"]).make()
    if sys.platform == "win32":
        _serve(target, replies, Path(setup["log"]), setup["timeout"])
        return

    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        if (child := os.fork()) == 0:
            _serve(target, replies, Path(setup["log"]), setup["timeout"])
            os._exit(_INPUT_CLOSED)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == _INPUT_CLOSED:
            return
        _reply(replies, {"died": status})


def _serve(target: Target, replies: TextIO, log_path: Path, timeout: float) -> None:
    for line in sys.stdin:
        with log_path.open("w", encoding="utf-8", buffering=1) as log:

            def watch(step: Step, log: TextIO = log) -> None:
                log.write(json.dumps(step_to_json(step)) + "\n")

            # The watchdog is a C thread: it ends a call that never returns to Python, even if the harness is gone.
            faulthandler.dump_traceback_later(timeout, exit=True)
            try:
                request = json.loads(line)
                outcome = run_case(target, requested_case(request, target), explain=request["explain"], watch=watch)
                reply = {"outcome": outcome_to_json(outcome)}
            except UsageError as error:
                reply = {"usage": {"message": str(error)}}
            faulthandler.cancel_dump_traceback_later()
        _reply(replies, reply)


def _reply(replies: TextIO, message: dict[str, Any]) -> None:
    replies.write(json.dumps(message) + "\n")
    replies.flush()


if __name__ == "__main__":
    main()
