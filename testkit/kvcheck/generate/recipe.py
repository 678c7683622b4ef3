"""What cases are drawn from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcheck.errors import UsageError

USUAL_LENGTH = 16
LONGEST = 1000


@dataclass(frozen=True)
class Recipe:
    arch: str
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Hyperparameters and context options that are not drawn."""
    length: int = USUAL_LENGTH
    """The most moves in a case. A move is one operation, or a few that belong together."""
    strict: bool = False
    self_replay: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.length <= LONGEST:
            raise UsageError(f"the length of a case must be from 1 to {LONGEST} moves, not {self.length}")

    @property
    def is_usual(self) -> bool:
        """Whether cases are drawn as in a default run, which is what a known finding's rate is of."""
        return self == Recipe(self.arch)
