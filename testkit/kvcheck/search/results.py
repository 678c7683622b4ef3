"""What a search has checked and found."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcheck.cases.outcome import Tally
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import SILENT
from kvcheck.oracle.choice import OracleKind


class Conclusion(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class Doubt(enum.Enum):
    """Why too little was checked to say."""

    NOTHING = enum.auto()
    MOST_UNCHECKED = enum.auto()
    NOT_SENT = enum.auto()
    NOT_REACHED = enum.auto()


@dataclass
class Result:
    """Of the search on one architecture. It is filled in as the search goes, so an interrupt loses nothing."""

    arch: str
    memory: str
    oracle: OracleKind
    reached: dict[str, int]
    """How many cases reached each state that this memory can be in."""
    quirks: tuple[str, ...] = ()
    """The target's, which only a strict search tries."""
    n_cases: int = 0
    seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)
    """The worst error is that of the cases which passed."""
    findings: list[Finding] = field(default_factory=list)
    known: Counter[Known] = field(default_factory=Counter)
    """The known findings that apply, and how many cases ran into each."""
    gone: list[Known] = field(default_factory=list)
    """The known findings whose own case now passes."""
    blunt: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By cache type: the smallest faults whose typical effect is under its tolerance. See `measure_bluntness`."""
    unsupported: Counter[str] = field(default_factory=Counter)
    """The cases that could not be run or judged, by reason."""
    n_unopened: int = 0
    """Those of them whose model or options the target lacks."""
    n_excused: int = 0
    """The cases that ended in a known finding, with no way round it."""
    too_common: list[Known] = field(default_factory=list)
    """The known findings that were met more often than their rate allows, and then excused no more."""
    other_arithmetic: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """The cases that self-replay judged because the target computes the model differently, by the settings to blame."""
    untried: list[str] = field(default_factory=list)
    """The target's calls, and values of its options, that no case has used."""
    essential: Collection[str] = ()
    """The states without which the search shows too little, where they can be reached."""
    target: tuple[str, str] = ("", "")
    """Its name and version."""
    not_sent: tuple[int, ...] | None = None
    """For a replay: the numbers of the steps that did not reach the target."""

    @property
    def verdict(self) -> Conclusion:
        if self.findings:
            return Conclusion.FAILED
        if self.n_cases and self.n_unopened == self.n_cases:
            return Conclusion.SKIPPED
        return Conclusion.INCONCLUSIVE if self.doubt else Conclusion.PASSED

    @property
    def doubt(self) -> Doubt | None:
        is_replay = self.not_sent is not None
        if 2 * (self.unsupported.total() + (0 if is_replay else self.n_excused)) > self.n_cases:
            return Doubt.MOST_UNCHECKED
        if self.not_sent:
            return Doubt.NOT_SENT
        if is_replay:
            return None if self.tally.n_ops or self.n_excused else Doubt.NOTHING
        if not self.tally.n_decodes:
            return Doubt.NOTHING
        return None if all(self.reached.get(state, 1) for state in self.essential) else Doubt.NOT_REACHED


def grouped(results: Sequence[Result]) -> list[list[Finding]]:
    """The findings of all architectures, with those of one pattern together."""
    groups: dict[str, list[Finding]] = {}
    for finding in (finding for result in results for finding in result.findings):
        kinds, none = finding.pattern.kinds, frozenset[Any]()
        shape = dataclasses.replace(
            finding.pattern, kinds=none if kinds <= SILENT else kinds, reached=none, causes=none
        )
        groups.setdefault(repr(shape), []).append(finding)
    return list(groups.values())
