"""What a search is asked to do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.fuzz.strategies import USUAL_LENGTH

EXAMPLES = 100


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    seed: int = 0
    examples: int | None = None
    """Cases for each architecture. Without it: as many as fit in `seconds`, or else the default number."""
    seconds: float | None = None
    max_findings: int = 20
    shard: tuple[int, int] = (1, 1)
    """Run only the first number's share of the cases, of as many shares as the second."""
    length: int = USUAL_LENGTH
    strict: bool = False
    self_replay: bool = False
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Hyperparameters and context options that are not drawn."""

    def __post_init__(self) -> None:
        for name in ("examples", "seconds", "max_findings", "length"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{name} must be more than 0, not {value}")
        if not 1 <= self.shard[0] <= self.shard[1]:
            raise UsageError(f"there is no shard {self.shard[0]} of {self.shard[1]}; they count from 1")
        # A case is plain data, so that it can be saved, and sent to a worker.
        plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in self.fixed.items()}
        object.__setattr__(self, "fixed", plain)

    @property
    def limit(self) -> int | None:
        """The cases of all shards together."""
        return self.examples or (None if self.seconds else EXAMPLES)

    @property
    def n_cases(self) -> int | None:
        return self.limit and len(range(self.shard[0] - 1, self.limit, self.shard[1]))
