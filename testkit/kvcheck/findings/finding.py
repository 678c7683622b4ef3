"""A finding: a shrunk failure, and its pattern."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Failure, Outcome
from kvcheck.cases.picture import Picture
from kvcheck.findings.patterns import Pattern


class Standing(enum.StrEnum):
    """How a failure compares with the baseline. Without one, all are new."""

    NEW = "new"
    OLD = "old"
    UNCLEAR = "unclear"
    """For a finding: it comes too rarely to say whether the baseline has it."""


@dataclass(frozen=True)
class Citation:
    """A fault of the catalogue, as a report names it."""

    name: str
    title: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    """What a device has to do with a finding."""

    device: str
    """As in "Vulkan0"."""
    backend: str
    """As in "vulkan"."""
    on_cpu_too: bool | None = None
    """None if the CPU cannot tell. The rest is looked into only if it passes."""
    needs_past: bool | None = None
    """If not, the fault is a kernel's or the driver's."""
    switch: str = ""
    """One that cures it."""
    n_switches: int = 0
    """How many were tried."""


@dataclass(frozen=True)
class Finding:
    case: Case
    outcome: Outcome
    pattern: Pattern
    n_ops_before: int = 0
    """How many operations the search had checked when it first failed."""
    pictures: tuple[Picture, ...] = field(default=(), repr=False)
    """One for each step."""
    replays: tuple[int, int] = (0, 0)
    """How many replays of the case failed, and how many there were."""
    n_cases: int = 1
    """How many of the drawn cases ran into it."""
    row: str = ""
    """The name of the result that lists it."""
    standing: Standing = Standing.NEW
    in_baseline: Outcome | None = None
    """For a new one: how its case ends there."""
    carried_to: str = ""
    """For an old one on an architecture that the baseline lacks: another, on which both builds fail alike."""
    rates: tuple[int, int, int] | None = None
    """For one that races: its failures in the new build and in the baseline, and the number of runs on each."""
    catalogued: Citation | None = None
    cure: Mapping[str, Any] = field(default_factory=dict)
    """For a lost hit: an option with which it is not lost."""
    on_device: OnDevice | None = None

    @property
    def only_on(self) -> OnDevice | None:
        """Its device, if the CPU passes."""
        return self.on_device if self.on_device and self.on_device.on_cpu_too is False else None

    @property
    def flaky(self) -> bool:
        return self.failure.flaky or self.replays[0] < self.replays[1]

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure is not None
        return self.outcome.failure

    def merged(self, other: "Finding") -> "Finding":
        """With another form of the same fault."""
        return replace(
            self,
            pattern=self.pattern.widened(other.pattern),
            n_ops_before=min(self.n_ops_before, other.n_ops_before),
            n_cases=self.n_cases + other.n_cases,
        )
