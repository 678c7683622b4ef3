"""An image in a decode. Each token id stands for a patch, whose embedding follows from the id by a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
import numpy as np

from kvengine.ext import HostArray

EMBEDDING_IN_C = "((id + 1) * (i * i % 251 + 1) % 293 - 146) / 64.0f"


@dataclass(frozen=True)
class Image:
    columns: Annotated[int, msgspec.Meta(ge=1, lt=2**20), "a whole number from 1 to a million"]
    first: Annotated[int, msgspec.Meta(ge=0, lt=2**20), "a whole number from 0 to a million"] = 0
    """How many of its patches came in earlier decodes. If any did, these have the highest position, not the next."""

    @classmethod
    def of(cls, places: Sequence[tuple[int, int]]) -> Self:
        """The narrowest that gives a feed's patches these places, which follow each other."""
        columns, (row, column) = 1 + max(column for _, column in places), places[0]
        return cls(columns, row * columns + column)

    def place(self, index: int) -> tuple[int, int]:
        """The row and the column of a feed's patch."""
        return divmod(self.first + index, self.columns)

    def __str__(self) -> str:
        words = f"an image {self.columns} wide"
        return f"{words}, from patch {self.first}" if self.first else words


def embedding(token: int, width: int) -> HostArray:
    """Exact in float32, and simple enough for a reproducer to compute."""
    return ((token + 1) * (np.arange(width) ** 2 % 251 + 1) % 293 - 146) / 64
