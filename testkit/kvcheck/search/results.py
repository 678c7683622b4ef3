"""What a search has checked and found."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kvcheck.cases.outcome import Tally
from kvcheck.findings.finding import Finding, Standing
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
    TROUBLE = enum.auto()
    LOST = enum.auto()
    UNCLEAR = enum.auto()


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
    name: str = ""
    """That of its row in a report: the architecture, or a model's or case's file."""
    trouble: str = ""
    """The error that ended the search."""
    old: list[Finding] = field(default_factory=list)
    """The faults that the baseline has too, or may have."""
    fixed: list[Finding] = field(default_factory=list)
    """The faults that only the baseline has."""
    n_lost: int = 0
    """The cases that only the baseline could run."""

    def __post_init__(self) -> None:
        self.name = self.name or self.arch

    @classmethod
    def blank(cls, arch: str, name: str = "") -> "Result":
        return cls(arch, "", OracleKind.EXACT, {}, name=name)

    def resumed(self) -> "Result":
        """To go on from. The case that was being shrunk, or met trouble, was not counted and will be run again."""
        return dataclasses.replace(self, trouble="", findings=[each for each in self.findings if each.replays[1]])

    @property
    def listed(self) -> list[Finding]:
        return [*self.findings, *self.old, *self.fixed]

    @property
    def verdict(self) -> Conclusion:
        if self.findings:
            return Conclusion.FAILED
        if self.n_cases and self.n_unopened == self.n_cases and not (self.n_lost or self.trouble):
            return Conclusion.SKIPPED
        return Conclusion.INCONCLUSIVE if self.doubt else Conclusion.PASSED

    @property
    def doubt(self) -> Doubt | None:
        is_replay = self.not_sent is not None
        if self.trouble:
            return Doubt.TROUBLE
        if any(each.standing is Standing.UNCLEAR for each in self.old):
            return Doubt.UNCLEAR
        if 2 * self.n_lost > self.n_cases:
            return Doubt.LOST
        if 2 * (self.unsupported.total() + (0 if is_replay else self.n_excused)) > self.n_cases:
            return Doubt.MOST_UNCHECKED
        if self.not_sent:
            return Doubt.NOT_SENT
        if is_replay:
            return None if self.tally.n_ops or self.n_excused else Doubt.NOTHING
        if not self.tally.n_decodes:
            return Doubt.NOTHING
        return None if all(self.reached.get(state, 1) for state in self.essential) else Doubt.NOT_REACHED


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one pattern together, with at most one of each row in a group."""
    groups: dict[tuple[str, int], list[Finding]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        counts[(shape := shape_of(finding)), finding.row] += 1
        groups.setdefault((shape, counts[shape, finding.row]), []).append(finding)
    return list(groups.values())


def shape_of(finding: Finding) -> str:
    """What one fault's findings have in common, whatever the architecture."""
    pattern = finding.pattern
    kinds = [] if pattern.kinds <= SILENT else sorted(pattern.kinds)
    needs = (pattern.ops, sorted(pattern.when.items()), pattern.batching, pattern.message, pattern.flaky)
    return repr((finding.standing, kinds, needs))
