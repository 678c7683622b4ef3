"""What is valid and fits is carried out, and what is not valid is refused."""

from collections.abc import Sequence
from typing import ClassVar

from kvcheck.cases.ops import Shift
from kvcheck.cases.outcome import Failure, Kind
from kvcheck.checks.check import Call, Check, Failed, Reply
from kvcheck.oracle.contract import Duty
from kvcheck.protocols.memory import CannotShift, Rule


def _own_words(failure: Failure) -> str:
    """Only a server's own words tell its refusals apart."""
    return failure.message.split(": ", 1)[-1] if failure.request else ""


WRONG_REFUSAL = Kind(
    "wrong refusal",
    effect="is refused, though it is valid",
    expected="The last step is valid, and is carried out.",
    assertion="assert not client.answers[{failure.request!r}].refusal, client.answers[{failure.request!r}].refusal",
    gist=_own_words,
)
_CROWDED_OUT = "the server refused a request for want of room beside others"
MISSING_REFUSAL = Kind(
    "missing refusal",
    effect="is accepted, though it is not valid",
    expected="The last step is refused, and changes nothing.",
)


class Refusals(Check):
    name = "refusals"
    lapses: ClassVar = {_CROWDED_OUT: 1}

    def on_call(self, call: Call) -> None:
        duty = _duty(call)
        self.count(obstacle="the target may accept or refuse" if duty is Duty.MAY_REFUSE else "")
        if duty is Duty.MUST_REFUSE and call.refusal is None:
            raise Failed(MISSING_REFUSAL, f"{call.op.name} was accepted, although {call.ruling.reason}")
        if duty is Duty.MUST_ACCEPT and call.refusal is not None:
            raise Failed(WRONG_REFUSAL, f"{call.op.name} must be accepted here, but was refused: {call.refusal}")

    def on_reply(self, reply: Reply) -> None:
        answer, id = reply.answer, reply.answer.query.id
        is_due = reply.fits and not _is_crowded(reply)
        if is_due:
            self.count()
        else:
            self.count(obstacle=_CROWDED_OUT if answer.refusal and reply.fits else "the request may not fit")
        if answer.refusal and is_due:
            raise Failed(WRONG_REFUSAL, f"request {id} fits, but was refused: {answer.refusal}", request=id)


def _duty(call: Call) -> Duty:
    """The contract's. After a refusal, the engine's own rules have a say too."""

    def any_applies(rules: Sequence[Rule]) -> bool:
        return any(rule.applies(call.before, call.op, call.ruling) for rule in rules)

    duty = call.ruling.duty
    if call.refusal is None or duty is Duty.MUST_REFUSE:
        return duty
    is_due = duty is Duty.MUST_ACCEPT or any_applies(call.capabilities.promises)
    cannot_shift = isinstance(call.refusal, CannotShift) and isinstance(call.op, Shift)
    if is_due and not cannot_shift and not any_applies(call.capabilities.refusals):
        return Duty.MUST_ACCEPT
    return Duty.MAY_REFUSE


def _is_crowded(reply: Reply) -> bool:
    queries = [each.query for each in (reply.answer, *reply.answer.alongside)]
    return reply.features.pool is not None and sum(query.n * query.length for query in queries) > reply.features.pool
