"""Each step returns: the engine does not raise, die or hang. The guard round a call sees it, or else the worker."""

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Call, Check, Failed, Reply
from kvcheck.errors import described, is_slip
from kvcheck.protocols.client import Died, Stuck

EXCEPTION = Kind(
    "exception",
    effect="raises an exception",
    signs=lambda failure: ("FAULT", failure.message.partition(":")[0]),
    gist=lambda failure: failure.message,
)
CRASH = Kind(
    "crash",
    effect="crashes the engine",
    signs=lambda failure: ("Died",),
    gist=lambda failure: failure.message,
    is_fatal=True,
)
HANG = Kind("hang", effect="never ends", signs=lambda failure: ("Stuck", "TimeoutError"), is_fatal=True)


class Returns(Check):
    name = "returns"

    def on_call(self, call: Call) -> None:
        self.count()

    def on_reply(self, reply: Reply) -> None:
        self.count()


def raised(error: BaseException) -> Failed:
    if isinstance(error, Stuck):
        return Failed(HANG, str(error))
    if isinstance(error, Died):
        return Failed(CRASH, error.how, "\n".join(error.log.splitlines()[-12:]))
    return Failed(EXCEPTION, *described(error), is_slip=is_slip(error))
