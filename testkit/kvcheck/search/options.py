"""What a search is asked to do."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from kvcheck.errors import UsageError
from kvcheck.protocols.declarations import declared
from kvengine.ext import unknown

T = TypeVar("T")
MOST_SHARDS = 999_999


class Stage(enum.StrEnum):
    """Of a run, in their order. Only the last depends on the seed."""

    CATALOGUE = "catalogue"
    SHORT = "short"
    DRAWN = "drawn"


STAGES = tuple(Stage)


def stages_named(names: Iterable[str] | str | None, *, quick: bool) -> tuple[Stage, ...] | None:
    if names is None:
        return (Stage.CATALOGUE, Stage.SHORT) if quick else None
    if quick:
        raise UsageError("--quick stands for --stages catalogue,short, so give only one of them")
    words = [word.strip().lower() for word in (names.split(",") if isinstance(names, str) else names)]
    for word in [word for word in words or [""] if word not in tuple(Stage)]:
        raise UsageError(unknown("stage", word, Stage))
    return tuple(stage for stage in Stage if stage in words)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    seed: int = 0
    examples: int | None = None
    """Drawn cases for each architecture. Without it: as many as fit in `seconds`, or else the default number."""
    seconds: float | None = None
    max_findings: int = 20
    shard: tuple[int, int] = (1, 1)
    """Run only the first number's share of the cases, of as many shares as the second."""
    stages: tuple[Stage, ...] | None = None
    """Without it, all. But a run that is asked for fewer `examples` than usual is spared the short cases."""

    def __post_init__(self) -> None:
        for name in ("examples", "seconds", "max_findings"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{name} must be more than 0, not {value}")
        if not 1 <= self.shard[0] <= self.shard[1] <= MOST_SHARDS:
            raise UsageError(
                f"there is no shard {self.shard[0]} of {self.shard[1]}; they count from 1 to {MOST_SHARDS:,}"
            )

    def for_target(self, target: object) -> "SearchOptions":
        """With the defaults filled in. A slow target has a number of cases of its own."""
        usual = declared(target).examples
        is_small = self.examples is not None and self.examples < usual
        stages = self.stages or ((Stage.CATALOGUE, Stage.DRAWN) if is_small else STAGES)
        return replace(self, stages=stages, examples=self.examples or (None if self.seconds else usual))

    def is_thorough(self, target: object) -> bool:
        """Whether it is asked for more than a default run, by a number of cases or by a time."""
        return self.examples > declared(target).examples if self.examples else self.seconds is not None

    def share_of(self, items: Iterable[T]) -> Iterator[T]:
        return islice(items, self.shard[0] - 1, None, self.shard[1])

    @staticmethod
    def first_pass(target: object) -> int:
        """How many cases each architecture gets, before any gets more."""
        return max(declared(target).examples // 10, 3)

    @property
    def n_drawn(self) -> int | None:
        """How many cases this shard draws, unless that is left to the time."""
        return self.examples and len(range(self.shard[0] - 1, self.examples, self.shard[1]))
