"""Where rounding blunts the oracle, a row is what the target itself gives with no copy, restore or rewind."""

from kvcheck.checks.check import Check, ComparedRow, ComparedToken, Failed
from kvcheck.checks.logits import WRONG_LOGITS, how_far_off
from kvcheck.protocols.client import Answer


class Routes(Check):
    name = "routes"

    def on_second_look(self, row: ComparedRow) -> None:
        seq, (record, pos), distance = row
        self.count(obstacle=distance.obstacle)
        if distance.is_wrong:
            raise Failed(
                WRONG_LOGITS,
                f"the logits of sequence {seq} at position {pos} are {how_far_off(distance)} "
                "from those of a fresh context with the same type of cache",
                seq=seq,
                pos=pos,
                patch=record.place,
                error=distance.error,
                allowed=distance.tolerance,
                by_own_route=True,
            )

    def on_second_answer(self, answer: Answer, token: ComparedToken) -> None:
        query, distance = answer.query, token.distance
        self.count(obstacle=distance.obstacle)
        if distance.is_wrong:
            raise Failed(
                WRONG_LOGITS,
                f"the logprobs of token 1 of request {query.id}, which reused {answer.reused} of {len(query.prompt)} "
                f"tokens, are {how_far_off(distance)} from those of a fresh server with the same type of cache",
                request=query.id,
                pos=len(query.prompt),
                error=distance.error * token.scale,
                allowed=distance.tolerance * token.scale,
                by_own_route=True,
            )
