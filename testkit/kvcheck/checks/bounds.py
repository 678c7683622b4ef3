"""After each step, a sequence's highest position is exact, and its lowest leaves out nothing that is in view."""

import operator
from collections.abc import Sequence
from typing import Any

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Check, Failed
from kvcheck.oracle.contract import pos_min_range
from kvcheck.oracle.history import History

WRONG_BOUNDS = Kind(
    "wrong bounds",
    effect="leaves a sequence with the wrong lowest or highest position",
    expected="The lowest and highest position of what each sequence holds.",
    is_silent=True,
)


class Bounds(Check):
    name = "bounds"

    def on_bounds(self, history: History, bounds: Sequence[tuple[int, int]], *, after_refusal: bool) -> None:
        self.count(obstacle="" if bounds else "the session has no bounds")
        for seq, (low, high) in enumerate(bounds):
            if low == high == -1 and not history.seqs[seq].entries:
                continue
            for (name, (first, last)), got in zip(right_bounds(history, seq).items(), (high, low), strict=True):
                if not first <= got <= last:
                    when = " after the refusal" if after_refusal else ""
                    wanted = first if first == last else f"from {first} to {last}"
                    message = f"{name}({seq}) is {got}{when}, and should be {wanted}"
                    raise Failed(WRONG_BOUNDS, message, seq=seq, after_refusal=after_refusal)


def right_bounds(history: History, seq: int) -> dict[str, tuple[int, int]]:
    """The least and the most that each question may be answered with. Reproducers assert these too."""
    highest = history.seqs[seq].next_pos - 1
    return {"seq_pos_max": (highest, highest), "seq_pos_min": pos_min_range(history, seq)}


def as_bounds(answers: Sequence[Any]) -> list[tuple[int, int]]:
    try:
        return [(operator.index(low), operator.index(high)) for low, high in answers]
    except (TypeError, ValueError):
        raise Failed(WRONG_BOUNDS, f"bounds should return two whole numbers, not {answers[0]!r:.80}") from None
