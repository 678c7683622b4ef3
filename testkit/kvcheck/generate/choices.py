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

    def shuffled(self, items: Sequence[T]) -> list[T]:
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items]

    def size(self, least: int, most: int) -> int:
        """Mostly at or next to a power of two, or to one and a half times one, as the sizes in real engines are."""
        edges = [edge << shift for shift in range(most.bit_length()) for edge in (1, 1, 1, 3)]
        sizes = sorted(edge + near for edge in edges for near in (0, 0, 1, -1) if least <= edge + near <= most)
        return least + self.below(most - least + 1) if self.one_in(4) or not sizes else self.pick(sizes)

    def turn(self) -> int:
        """The case's place in its run, where it has one."""
        return 0

    def tokens(self, n: int, n_vocab: int) -> tuple[int, ...]:
        """Any number of varied tokens, for the price of two choices."""
        first, step = self.below(n_vocab), self.below(n_vocab)
        return tuple((first + i * (step + i)) % n_vocab for i in range(n))


class SeededChoices(Choices):
    """Far cheaper than Hypothesis. Any case of a run can be drawn without the ones before it."""

    def __init__(self, seed: int, index: int = 0) -> None:
        self._random = random.Random(f"{seed}:{index}").random  # the one method that Python promises not to change
        self._index = index

    def turn(self) -> int:
        return self._index

    def below(self, n: int) -> int:
        return int(self._random() * n)

    def repeat(self, most: int, part: Callable[[Choices], None]) -> None:
        for _ in range(most - self.below(most // 2 + 1)):
            part(self)
