"""Every row of logits, and every logprob, is the oracle's."""

from collections.abc import Sequence
from typing import ClassVar

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Check, ComparedRow, ComparedToken, Distance, Failed
from kvcheck.protocols.client import Answer

NEAR_TIE = "a choice of experts or keys nearly tied"
NO_LOGPROB = "the server gave no logprob"
_NONE_AT_FIRST = "the server gave no logprob for a first token"

WRONG_LOGITS = Kind(
    "wrong logits",
    effect="gives wrong logits",
    expected="The same numbers as when the same history is computed without a cache, up to rounding.",
    assertion="""\
answer = client.answers[{failure.request!r}]
oracle = {failure.oracle}  # in float64, with no cache
for index, tokens in enumerate(answer.completions):
    for i, token in enumerate(tokens):
        text = answer.text(index)[: len(answer.query.prompt) + i]
        wanted = oracle.get(text) or uncached(text, answer.query)
        got = token.top or ([] if token.logprob is None else [token.logprob])
        error = max((abs(one - other) for one, other in zip(got, wanted)), default=0)
        assert error <= {failure.allowed:.2g}, f"token {{i + 1}} has logprobs {{got}}, and without a cache {{wanted}}"
""",
    is_silent=True,
)


class Logits(Check):
    name = "logits"
    sees_contents = True
    lapses: ClassVar = {NO_LOGPROB: 4, _NONE_AT_FIRST: 0.005}  # some give none for a draft, which is never first

    def on_rows(self, rows: Sequence[ComparedRow]) -> None:
        for seq, (record, pos), distance in rows:
            self.count(obstacle=distance.obstacle)
            if distance.is_wrong:
                patch = f", patch {record.place}," if record.place else ""
                raise Failed(
                    WRONG_LOGITS,
                    f"the logits of sequence {seq} at position {pos}{patch} are {how_far_off(distance)}",
                    seq=seq,
                    pos=pos,
                    patch=record.place,
                    error=distance.error,
                    allowed=distance.tolerance,
                )

    def on_token(self, answer: Answer, index: int, token: ComparedToken) -> None:
        query, distance = answer.query, token.distance
        self.count(obstacle=_NONE_AT_FIRST if (token.i, distance.obstacle) == (0, NO_LOGPROB) else distance.obstacle)
        if distance.is_wrong:
            whose = f"request {query.id}" if query.n == 1 else f"completion {index + 1} of request {query.id}"
            reuse = "" if answer.reused is None else f", which reused {answer.reused} of {len(query.prompt)} tokens,"
            raise Failed(
                WRONG_LOGITS,
                f"the logprobs of token {token.i + 1} of {whose}{reuse} are {how_far_off(distance)}",
                request=query.id,
                pos=len(query.prompt) + token.i,
                error=distance.error * token.scale,
                allowed=distance.tolerance * token.scale,
                oracle={answer.text(index)[: len(query.prompt) + token.i]: token.wanted} if token.wanted else {},
            )


def how_far_off(distance: Distance) -> str:
    return f"off by {distance.error:.2g} (tolerance {distance.tolerance:.2g})"
