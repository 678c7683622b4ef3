"""Where a generator's choices come from. The first of any choices is the simplest, which Hypothesis shrinks towards."""

import abc
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Choices(abc.ABC):
    @abc.abstractmethod
    def below(self, n: int) -> int: ...

    @abc.abstractmethod
    def repeat(self, most: int, part: Callable[["Choices"], None]) -> None:
        """Draw up to so many parts of a case, each of which could be left out."""

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def one_in(self, n: int) -> bool:
        return self.below(n) == n - 1

    def tokens(self, n: int, n_vocab: int) -> tuple[int, ...]:
        """Any number of varied tokens, for the price of two choices."""
        first, step = self.below(n_vocab), self.below(n_vocab)
        return tuple((first + i * (step + i)) % n_vocab for i in range(n))


class SeededChoices(Choices):
    """Far cheaper than Hypothesis. Any case of a run can be drawn without the ones before it."""

    def __init__(self, seed: int, index: int = 0) -> None:
        self._random = random.Random(f"{seed}:{index}").random  # the one method that Python promises not to change

    def below(self, n: int) -> int:
        return int(self._random() * n)

    def repeat(self, most: int, part: Callable[[Choices], None]) -> None:
        for _ in range(most - self.below(most // 2 + 1)):
            part(self)
