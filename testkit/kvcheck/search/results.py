"""What a search has checked and found."""

import enum
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from kvcheck.cases.control import Control
from kvcheck.cases.outcome import Occasion, Tally
from kvcheck.checks import CHECKS
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import are_silent
from kvcheck.oracle.choice import OracleKind

T = TypeVar("T")
OTHERS = "others in the catalogue"
"""The name of the row for the faults of architectures that are not searched."""
MANY_ROWS = 12
"""A run with more results than this cannot give each its full attention."""
_MOST_STALLS = 2
_ENOUGH_DRAWN = 50


class Verdict(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class Doubt(enum.Enum):
    """Why too little was checked to say."""

    NOTHING = enum.auto()
    NOT_BEGUN = enum.auto()
    MOST_UNCHECKED = enum.auto()
    NOT_SENT = enum.auto()
    NOT_REACHED = enum.auto()
    TROUBLE = enum.auto()
    UNCLEAR = enum.auto()
    UNJUDGED = enum.auto()
    ABANDONED = enum.auto()
    STALLS = enum.auto()
    TOO_WIDE = enum.auto()
    CONTROL_PASSED = enum.auto()
    NONE_CAUGHT = enum.auto()


class Fate(enum.StrEnum):
    """How a control came out. Of two tries, the one that is listed first stands."""

    KNOWN = "known"
    """An entry that asks for no particular options excuses it."""
    CAUGHT = "caught"
    PASSED = "passed"
    BLUNT = "under the tolerance"
    OLD = "old"
    """Only the baseline fails without the control too, and would excuse it."""
    HIDDEN = "hidden"
    """The case fails without the control too."""


class Sighting(enum.StrEnum):
    """How a fault of the catalogue came out."""

    WAITING = "not replayed"
    FAILS = "fails"
    KNOWN = "known"
    OLD = "old"
    PASSES = "passes"
    CANNOT_RUN = "cannot run"


@dataclass
class ShortCases:
    """How far a search has come with them."""

    n_tours: int = 0
    n_tours_done: int = 0
    n_setups: int = 0
    forms: list[str] = field(default_factory=list)
    """Those that were judged alone."""
    paired_forms: list[str] = field(default_factory=list)
    n_alone: int = 0
    n_pairs: int = 0
    n_failed: int = 0
    """Those that met a fault or went round one, and so were judged only in part. The counts above have them too."""
    n_spared: int = 0
    """The tours of pairs that were left out, as the target is slow."""

    def __add__(self, other: "ShortCases") -> "ShortCases":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums |= {name: [*dict.fromkeys(sums[name])] for name in ("forms", "paired_forms")}
        return replace(ShortCases(**sums), n_setups=max(self.n_setups, other.n_setups))

    def count(self, legs: Iterable[Sequence[str]], *, n_failed: int) -> None:
        self.n_failed += n_failed
        for leg in legs:
            names = self.forms if len(leg) == 1 else self.paired_forms
            names += [name for name in dict.fromkeys(leg) if name not in names]
            self.n_alone += len(leg) == 1
            self.n_pairs += len(leg) == 2


Fates = dict[str, dict[Control, Fate]]
"""By cache type."""


def _joined_by(join: Callable[[Any, Any], Any], empty: Callable[[], T]) -> T:
    """A field that starts `empty`, and to which each shard has something to add."""
    return field(default_factory=empty, metadata={"join": join})


def _summed(empty: Callable[[], T]) -> T:
    return _joined_by(operator.add, empty)


def _counts_together(ours: Mapping[T, int], theirs: Mapping[T, int]) -> Counter[T]:
    """Unlike the sum of two counters, it keeps what neither has met."""
    return Counter({key: ours.get(key, 0) + theirs.get(key, 0) for key in (*ours, *theirs)})


def fates_together(ours: Fates | None, theirs: Fates | None) -> Fates | None:
    if ours is None or theirs is None:
        return ours or theirs
    joined = {cache_type: dict(fates) for cache_type, fates in ours.items()}
    for cache_type, fates in theirs.items():
        for control, fate in fates.items():
            earlier = joined.setdefault(cache_type, {}).get(control, fate)
            joined[cache_type][control] = min(earlier, fate, key=list(Fate).index)
    return joined


def _each_once(ours: list[T], theirs: list[T]) -> list[T]:
    return [*dict.fromkeys(ours + theirs)]


def _findings_together(ours: Sequence[Finding], theirs: Sequence[Finding]) -> list[Finding]:
    joined = list(ours)
    for finding in theirs:
        alike = [i for i, each in enumerate(ours) if shape_of(each) == shape_of(finding)]
        same = [i for i in alike if ours[i].failure.cause == finding.failure.cause] or alike
        if same:
            joined[same[0]] = joined[same[0]].merged(finding)
        else:
            joined.append(finding)
    return joined


@dataclass
class Result:
    """Of the search on one architecture. It is filled in as the search goes, so an interrupt loses nothing.

    JSON reports store these fields under their names, and `joined` follows what each says here.
    """

    arch: str
    memory: str = ""
    """Its kind, once the search has started."""
    oracle: OracleKind = OracleKind.EXACT
    reached: dict[str, int] = _joined_by(_counts_together, dict)
    """How many cases reached each state that this memory can be in."""
    quirks: tuple[str, ...] = ()
    """The target's, which only a strict search tries."""
    n_cases: int = _summed(int)
    """Drawn cases, and tours of short ones."""
    n_drawn: int = _summed(int)
    short: ShortCases = _summed(ShortCases)
    catalogue: dict[str, Sighting] = _joined_by(operator.or_, dict)
    """By the faults' names."""
    seconds: float = _summed(float)
    tally: Tally = _summed(Tally)
    """The worst error is that of the cases which passed."""
    checks: Counter[Occasion] = _summed(Counter)
    findings: list[Finding] = _joined_by(_findings_together, list)
    known: Counter[Known] = _joined_by(_counts_together, Counter)
    """The known findings that apply, and how many cases ran into each."""
    known_in_drawn: Counter[Known] = _summed(Counter)
    """How many drawn cases did. An entry's rate is of those."""
    gone: list[Known] = field(default_factory=list)
    """The known findings whose own case now passes."""
    controls: Fates | None = _joined_by(fates_together, lambda: None)
    """None where none are run, as in a replay."""
    blunt: dict[str, tuple[str, ...]] = _joined_by(operator.or_, dict)
    """By cache type: the controls whose effect is under its tolerance."""
    too_wide: list[Known] = _joined_by(_each_once, list)
    """The known findings that excuse a control. One for particular options does no harm until a case meets it."""
    thresholds: dict[str, int] = field(default_factory=dict)
    """The model's mechanisms that act only on a sequence of more than so many tokens."""
    abandoned: Counter[str] = _summed(Counter)
    """The calls at which the target gave a case up as unsupported."""
    n_stalls: int = _summed(int)
    """The cases that hung, and did not when they were run again."""
    unsupported: Counter[str] = _summed(Counter)
    """The cases that could not be run or judged, by reason."""
    n_unopened: int = _summed(int)
    """Those of them whose model or options the target lacks."""
    n_excused: int = _summed(int)
    """The cases that ended in a known finding, with no way round it."""
    too_common: list[Known] = _joined_by(_each_once, list)
    """The known findings that were met more often than their rate allows, and then excused no more."""
    other_arithmetic: Counter[tuple[str, ...]] = _summed(Counter)
    """The cases that self-replay judged because the target computes the model differently, by the settings to blame."""
    untried: list[str] = _joined_by(lambda ours, theirs: [each for each in ours if each in theirs], list)
    """The target's calls, and values of its options, that no case has used."""
    essential: tuple[str, ...] = ()
    """The states without which the search shows too little, where they can be reached."""
    target: tuple[str, str] = ("", "")
    """Its name and version."""
    not_sent: tuple[int, ...] | None = None
    """For a replay: the numbers of the steps that did not reach the target."""
    name: str = ""
    """That of its row in a report: the architecture, or a model's or case's file."""
    trouble: str = _joined_by(lambda ours, theirs: ours or theirs, str)
    """The error that ended the search."""
    old: list[Finding] = _joined_by(_findings_together, list)
    """The faults that the baseline has too, or may have."""
    fixed: list[Finding] = _joined_by(_findings_together, list)
    """The faults that only the baseline has."""
    cache_on: Counter[str] = _summed(Counter)
    """In a run on a device: how many cases had their cache on which devices."""

    def __post_init__(self) -> None:
        self.name = self.name or self.arch

    def joined(self, other: "Result") -> "Result":
        """With another shard's. One that never started has tried nothing."""
        if other.memory and not self.memory:
            return other.joined(self)
        other = other if other.memory else replace(other, untried=self.untried)
        joins = {each.name: each.metadata["join"] for each in fields(self) if each.metadata}
        return replace(self, **{name: join(getattr(self, name), getattr(other, name)) for name, join in joins.items()})

    def resumed(self) -> "Result":
        """To go on from. The case that was being shrunk, or met trouble, was not counted and will be run again."""
        findings = [each for each in self.findings if each.replays[1]]
        old = [each for each in self.old if each.replays[1] or each.standing is Standing.OLD]
        return replace(self, trouble="", findings=findings, old=old)

    @property
    def listed(self) -> list[Finding]:
        return [*self.findings, *self.old, *self.fixed]

    @property
    def is_only_catalogue(self) -> bool:
        """Whether it is the row of the `OTHERS`, or its run has no other stage."""
        return bool(self.catalogue) and self.controls is None

    @property
    def is_unopened(self) -> bool:
        """Whether the target has lacked the model or the options of every case so far."""
        return 0 < self.n_cases == self.n_unopened

    @property
    def is_cut_short(self) -> bool:
        """Whether the run ended before the catalogue and the short cases did."""
        is_unfinished = Sighting.WAITING in self.catalogue.values() or self.short.n_tours_done < self.short.n_tours
        return is_unfinished and not self.is_unopened

    @property
    def is_thin(self) -> bool:
        """Whether a pass rests on too few cases to mean much."""
        has_all_short = self.short.n_tours_done == self.short.n_tours > 0
        return self.not_sent is None and not has_all_short and self.n_drawn < _ENOUGH_DRAWN

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.FAILED
        if self.is_unopened and not self.trouble:
            return Verdict.SKIPPED
        if self.is_only_catalogue and {*self.catalogue.values()} == {Sighting.CANNOT_RUN}:
            return Verdict.SKIPPED
        return Verdict.INCONCLUSIVE if self.doubt else Verdict.PASSED

    @property
    def doubt(self) -> Doubt | None:
        is_replay = self.not_sent is not None
        if self.trouble:
            return Doubt.TROUBLE
        if any(each.standing is Standing.UNCLEAR for each in self.old):
            return Doubt.UNCLEAR
        if self.is_only_catalogue:
            return Doubt.NOT_BEGUN if self.is_cut_short else None
        if not self.n_cases and not is_replay:
            return Doubt.NOT_BEGUN
        if self.n_stalls > _MOST_STALLS:
            return Doubt.STALLS
        if 2 * (self.unsupported.total() + (0 if is_replay else self.n_excused)) > self.n_cases:
            return Doubt.MOST_UNCHECKED
        if self.not_sent:
            return Doubt.NOT_SENT
        if self.lapses:
            return Doubt.UNJUDGED
        if is_replay:
            return None if self.tally.n_ops or self.n_excused else Doubt.NOTHING
        if self.abandoned.keys() & self.untried:
            return Doubt.ABANDONED
        if not any(self.checks[Occasion(check.name)] for check in CHECKS if check.sees_contents):
            return Doubt.NOTHING
        if not all(self.reached.get(state, 1) for state in self.essential):
            return Doubt.NOT_REACHED
        return None if self.controls is None else self._doubt_of_sight()

    @property
    def lapses(self) -> list[Occasion]:
        """What kept a check from judging too often, and was the target's doing."""
        shares = {Occasion(check.name, why): share for check in CHECKS for why, share in check.lapses.items()}
        return [each for each, share in shares.items() if self.checks[each] > share * self.checks[Occasion(each.check)]]

    def controls_that_were(self, fate: Fate) -> list[Control]:
        found = (control for fates in (self.controls or {}).values() for control in fates if fates[control] is fate)
        return [*dict.fromkeys(found)]

    def _doubt_of_sight(self) -> Doubt | None:
        if self.controls_that_were(Fate.KNOWN) or any(self.known[entry] for entry in self.too_wide):
            return Doubt.TOO_WIDE
        if self.controls_that_were(Fate.PASSED):
            return Doubt.CONTROL_PASSED
        seen = self.controls_that_were(Fate.CAUGHT)
        if not self.old:  # the baseline has excused nothing
            seen += self.controls_that_were(Fate.OLD)
        return None if set(seen) - {Control.CUT} else Doubt.NONE_CAUGHT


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
    if finding.catalogued and finding.standing is Standing.OLD:
        return finding.catalogued.name
    pattern = finding.pattern
    kinds = [] if are_silent(pattern.kinds) else sorted(pattern.kinds)
    needs = (pattern.ops, sorted(pattern.when.items()), pattern.batching, pattern.message, pattern.flaky)
    return repr((finding.standing, kinds, needs, bool(finding.only_on)))
