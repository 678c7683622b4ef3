"""What a search is asked to do."""

from dataclasses import dataclass, replace

from kvcheck.errors import UsageError
from kvcheck.protocols.declarations import EXAMPLES, declared

MOST_SHARDS = 999_999


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    seed: int = 0
    examples: int | None = None
    """Cases for each architecture. Without it: as many as fit in `seconds`, or else the default number."""
    seconds: float | None = None
    max_findings: int = 20
    shard: tuple[int, int] = (1, 1)
    """Run only the first number's share of the cases, of as many shares as the second."""

    def __post_init__(self) -> None:
        for name in ("examples", "seconds", "max_findings"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{name} must be more than 0, not {value}")
        if not 1 <= self.shard[0] <= self.shard[1] <= MOST_SHARDS:
            raise UsageError(
                f"there is no shard {self.shard[0]} of {self.shard[1]}; they count from 1 to {MOST_SHARDS:,}"
            )

    def for_target(self, target: object) -> "SearchOptions":
        """A slow target has a default number of cases of its own."""
        return self if self.examples or self.seconds else replace(self, examples=declared(target).examples)

    @staticmethod
    def first_pass(target: object) -> int:
        """How many cases each architecture gets, before any gets more."""
        return max(declared(target).examples // 10, 3)

    @property
    def limit(self) -> int | None:
        """The cases of all shards together."""
        return self.examples or (None if self.seconds else EXAMPLES)

    @property
    def n_cases(self) -> int | None:
        return self.limit and len(range(self.shard[0] - 1, self.limit, self.shard[1]))
