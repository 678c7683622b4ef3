"""Many small choices from one draw of Hypothesis, which is far cheaper than a draw for each."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

N_BYTES = 4


class Dice:
    """Zero bytes make the first choice every time, so Hypothesis shrinks towards the simplest."""

    def __init__(self, entropy: bytes) -> None:
        self._left = int.from_bytes(hashlib.blake2b(entropy).digest()) if any(entropy) else 0

    def below(self, n: int) -> int:
        self._left, value = divmod(self._left, n)
        return value

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def one_in(self, n: int) -> bool:
        return self.below(n) == n - 1

    def tokens(self, n: int, n_vocab: int) -> tuple[int, ...]:
        """Any number of varied tokens, for the price of two choices."""
        first, step = self.below(n_vocab), self.below(n_vocab)
        return tuple((first + i * (step + i)) % n_vocab for i in range(n))
