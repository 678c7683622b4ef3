"""The generators as Hypothesis strategies. Hypothesis makes each choice, so it can shrink each."""

from collections.abc import Callable
from typing import TypeVar

from hypothesis import assume, strategies as st

from kvcheck.cases.ops import Op
from kvcheck.generate.choices import Choices, SeededChoices
from kvcheck.generate.memory_cases import MoveList
from kvcheck.properties.checker import Checker

T = TypeVar("T")

_MOST_PARTS = 100
"""Hypothesis gives up on an example with too many choices, so the rest of a longer case comes from a drawn seed."""
_ATTEMPTS = 20


class _DrawnChoices(Choices):
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, n: int) -> int:
        return self._draw(st.integers(0, max(n - 1, 1))) % n  # always a draw, so that later ones keep their places

    def repeat(self, most: int, part: Callable[[Choices], None]) -> None:
        def perhaps(choices: Choices) -> None:
            if choices.below(4):  # Hypothesis cannot cut out a long run of choices, but it can set them all to zero
                part(choices)

        for _ in range(min(most, _MOST_PARTS)):
            self._draw(drawn(perhaps))
        if most > _MOST_PARTS:
            SeededChoices(self.below(2**16)).repeat(most - _MOST_PARTS, part)


@st.composite
def drawn(draw: st.DrawFn, generator: Callable[[Choices], T]) -> T:
    return generator(_DrawnChoices(draw))


def moves(checker: Checker) -> st.SearchStrategy[list[Op]]:
    """A few operations that belong together, aimed at what the checker's memory holds now. It shrinks to none."""

    def move(choices: Choices) -> list[Op]:
        moves = MoveList(checker.history, checker.capabilities, checker.case.strict)
        choices.repeat(1, moves.draw)
        return moves.ops

    return drawn(move)


def operations(checker: Checker) -> st.SearchStrategy[Op]:
    """One operation that the checker's target can be sent next."""

    def operation(choices: Choices) -> Op:
        moves = MoveList(checker.history, checker.capabilities, checker.case.strict)
        for _ in range(_ATTEMPTS):
            if not moves.ops:
                moves.draw(choices)
        assume(moves.ops)
        return moves.ops[0]

    return drawn(operation)
