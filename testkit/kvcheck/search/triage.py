"""Deciding whether a failure is known, old, found already or new, and making a finding of an unlisted one."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from kvcheck.cases.batching import unbatched
from kvcheck.cases.case import Case
from kvcheck.cases.operation import Batching
from kvcheck.cases.outcome import Cause, Outcome
from kvcheck.checks.hits import LOST_HIT
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.checks.returns import HANG
from kvcheck.errors import UsageError
from kvcheck.findings.catalogue import catalogue_of
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.known import Known, covers, runs_on
from kvcheck.findings.patterns import Pattern, are_silent, labels
from kvcheck.levels import level_of
from kvcheck.oracle.choice import OracleKind
from kvcheck.search.baseline import Baseline
from kvcheck.search.cures import with_cure
from kvcheck.search.devices import DeviceTriage
from kvcheck.search.options import Stage
from kvcheck.search.results import Result
from kvcheck.search.shrinking import is_valid, shrink
from kvcheck.workers.pool import Pool
from kvengine import EngineError

N_REPLAYS = 5
_MOST_DETOURS = 3
_RACE_TRIES = 3
_AUDITED = {3**n for n in range(20)}
"""The first, third, ninth... case that meets a pattern is shrunk and explained, to see that it has the same cause."""


class Triage:
    """It keeps its findings, and its counts of the known ones, in the result."""

    def __init__(
        self,
        pool: Pool,
        result: Result,
        fixed: Collection[str],
        *,
        rates_apply: bool = False,
        baseline: Baseline | None = None,
        peers: Sequence[Result] = (),
    ) -> None:
        """Settings in `fixed` are not shrunk away. `peers` are the results for the run's other architectures."""
        self._pool, self._result, self._fixed, self._rates_apply = pool, result, fixed, rates_apply
        self._baseline, self._peers, self._level = baseline, peers, level_of(pool.target)
        self._shrink = functools.partial(shrink, run=self.run, fixed=fixed, level=self._level)
        self._devices = DeviceTriage(pool)
        self._borrowed: set[str] = set()
        self.stage = Stage.DRAWN
        """Rates are of drawn cases alone."""

    def follow_up(self, case: Case, outcome: Outcome, *, as_it_is: bool = False) -> tuple[Case, Outcome]:
        """Steer a failing case round what is listed so far, and return what is left of it."""
        met: set[int] = set()
        n_detours = 0
        case, outcome = self._sharpened(case, outcome)
        while outcome.failure:
            n_ops = self._result.tally.n_ops + outcome.tally.n_ops
            match = self._match(case, outcome) or self._old_and_catalogued(case, outcome)
            match = match or self._known_race(case, outcome)
            match = match or (None if as_it_is else self._borrow(case, outcome, n_ops))
            if match is None:
                if self._add(case, outcome, n_ops, shrink=not as_it_is) is Standing.NEW:
                    break
                if (match := self._match(case, outcome)) is None:
                    self._result.n_excused += 1
                    break
            elif id(match.pattern) not in met and self._count(match) in _AUDITED and not _is_old(match):
                self._audit(match.pattern, case, outcome, n_ops)
            met.add(id(match.pattern))
            if (avoided := match.pattern.avoided(case)).ops == case.ops and n_detours < _MOST_DETOURS:
                avoided, n_detours = self._level.detour(case, outcome), n_detours + 1
            if avoided.ops == case.ops:
                self._result.n_excused += isinstance(match, Known) or _is_old(match)
                break
            case, outcome = self._sharpened(avoided, self._pool.run(avoided))
            as_it_is = False
        return case, outcome

    def excuse_for(self, case: Case, outcome: Outcome) -> Known | Standing:
        """What `follow_up` would make of a failure, had nothing been found yet. It lists and counts nothing."""
        while True:
            case, outcome = self._sharpened(case, outcome)
            fitting = [entry for entry in self._known_for(case) if entry.pattern.fits(case, outcome)]
            if any(entry.pattern.causes for entry in fitting):
                outcome = self._pool.explained(case, outcome)
                fitting = [entry for entry in fitting if entry.pattern.fits(case, outcome)]
            if not fitting:
                return self._standing(case, outcome)
            entry = max(fitting, key=lambda entry: _rank(entry, case))
            avoided = entry.pattern.avoided(case)
            if avoided.ops == case.ops or not (outcome := self._pool.run(avoided)).failure:
                return entry
            case = avoided

    def run(self, case: Case, *, once: bool = False) -> Outcome:
        outcome = self._pool.run_once(case) if once else self._pool.run(case)
        return self._baseline.with_losses(case, outcome) if self._baseline else outcome

    def _sharpened(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
        case, outcome = self._devices.sharpened(case, outcome)
        if self._baseline is None:
            return case, outcome
        return self._baseline.sharpened(case, self._baseline.with_losses(case, outcome), self._pool.run)

    def note_fix(self, case: Case, outcome: Outcome, *, as_it_is: bool = False) -> None:
        """For a triage with the two builds the other way round: list a failure that only the old one has."""
        if self._match(case, outcome):
            return
        if self._standing(case, outcome) is Standing.NEW and (short := self._from_the_catalogue(case, outcome)):
            if short.catalogued not in [each.catalogued for each in self._result.findings]:
                self._result.findings.append(short)
        elif as_it_is or not self._borrow(case, outcome, 0):
            self._add(case, outcome, 0, shrink=not as_it_is)

    def batch_to_blame(self, case: Case, outcome: Outcome) -> Batching | None:
        """A kind of batch that is all which a listed fault needs, if the case passes without it."""
        listed: list[Known | Finding] = [*self._known_for(case), *self._result.findings, *self._result.old]
        fitting = (each.pattern for each in listed if not each.pattern.ops and each.pattern.fits(case, outcome))
        suspects = dict.fromkeys(pattern.batching for pattern in fitting if pattern.batching)
        return next((each for each in suspects if not self._pool.run(unbatched(case, each)).failure), None)

    def _known_for(self, case: Case) -> list[Known]:
        return [entry for entry in self._result.known if covers(entry.archs, case.build_model().arch)]

    def _standing(self, case: Case, outcome: Outcome) -> Standing:
        return self._baseline.standing(case, outcome) if self._baseline else Standing.NEW

    def _match(self, case: Case, outcome: Outcome, standing: Standing | None = None) -> Known | Finding | None:
        result, standing = self._result, standing or self._standing(case, outcome)
        seen: list[Known | Finding] = [each for each in self._known_for(case) if each not in result.too_common]
        seen += result.findings if standing is not Standing.OLD else ()
        seen += (old for old in result.old if standing is not Standing.NEW)
        fitting = [each for each in seen if each.pattern.fits(case, outcome)]
        return max(fitting, key=lambda each: _rank(each, case), default=None)

    def _known_race(self, case: Case, outcome: Outcome) -> Known | None:
        """An entry for a failure that does not come again, if this one does not."""
        assert outcome.failure is not None
        if outcome.failure.kind.is_fatal:  # its worker has tried it again already
            return None
        once = replace(outcome, failure=replace(outcome.failure, flaky=True))
        races = [entry for entry in self._known_for(case) if entry.pattern.flaky and entry.pattern.fits(case, once)]
        return races[0] if races and not all(self.run(case).failure for _ in range(_RACE_TRIES)) else None

    def _old_and_catalogued(self, case: Case, outcome: Outcome) -> Finding | None:
        """Nobody needs it shrunk again, and the catalogue's pattern takes in all its forms."""
        if self._standing(case, outcome) is not Standing.OLD or not (short := self._from_the_catalogue(case, outcome)):
            return None
        self._result.old.append(replace(short, standing=Standing.OLD, n_cases=0))
        return self._result.old[-1]

    def _borrow(self, case: Case, outcome: Outcome, n_ops: int) -> Known | Finding | None:
        """Most faults are in many architectures, so another's shrunk case may save the shrinking."""
        for other in (each for peer in self._peers if peer is not self._result for each in peer.listed):
            key = repr((other.case.ops, other.case.context, other.pattern.when))
            if key in self._borrowed or other.flaky or not other.pattern.fits(case, outcome):
                continue
            self._borrowed.add(key)
            model = {name: value for name, value in other.case.model.items() if name in case.model}
            model |= {name: value for name, value in case.model.items() if name in self._fixed}
            small = replace(case, ops=other.case.ops, model=model, context=other.case.context, exact=other.case.exact)
            if is_valid(small, case, self._fixed) and other.pattern.fits(small, failing := self.run(small)):
                if self._match(small, failing) is None:
                    self._add(small, failing, n_ops, shrink=False, n_cases=0)
                if match := self._match(case, outcome):
                    return match
        return None

    def _count(self, match: Known | Finding) -> int:
        result = self._result
        is_drawn = self.stage is Stage.DRAWN
        if isinstance(match, Finding):
            if not is_drawn:
                return 0
            listed = result.old if _is_old(match) else result.findings
            listed[listed.index(match)] = replace(match, n_cases=match.n_cases + 1)
            return match.n_cases + 1 if match.n_cases else 0  # a borrowed one has just been explained
        result.known[match] += 1
        if is_drawn:
            result.known_in_drawn[match] += 1
            if self._rates_apply and match.is_too_common(result.known_in_drawn[match], result.n_drawn + 1):
                result.too_common.append(match)
        return result.known[match]

    def _audit(self, pattern: Pattern, case: Case, outcome: Outcome, n_ops: int) -> None:
        if not (pattern.causes and outcome.failure and outcome.failure.kind is WRONG_LOGITS):
            return
        if self._result.oracle == OracleKind.SELF_REPLAY:  # it explains nothing, so there is no cause to compare
            return
        if self._level.is_dear_to_shrink:
            failure = self._pool.explained(case, outcome).failure
            if failure is None or failure.cause is None:  # it races, and would shrink into whatever else does
                return
            if failure.cause in pattern.causes - {Cause.UNEXPLAINED}:
                return
        case, outcome = self._shrink(case, outcome, wanted=pattern.fits)
        if self._match(case, outcome := self._pool.explained(case, outcome)) is None:
            self._add(case, outcome, n_ops, shrink=False)

    def _add(self, case: Case, outcome: Outcome, n_ops: int, *, shrink: bool, n_cases: int = 1) -> Standing:
        assert outcome.failure is not None
        result, standing = self._result, self._standing(case, outcome)
        try:
            if shrink and not outcome.failure.flaky:
                case, outcome = self._shrink(case, outcome, wanted=functools.partial(self._is_unlisted, standing))
            if race := self._known_race(case, outcome):  # a long case may meet it every time, and a shrunk one not
                result.known[race] += 1
                return standing
            new = replace(self._finding(case, outcome), n_ops_before=n_ops, n_cases=n_cases)
            self._list(new, result.old if _is_old(new) else result.findings)
        except BaseException:  # the run is ending: keep the failure as it stands
            assert outcome.failure is not None
            pattern = Pattern(frozenset({outcome.failure.kind}), labels(case))
            unshrunk = Finding(case, outcome, pattern, n_ops, row=result.name, standing=standing)
            (result.old if _is_old(unshrunk) else result.findings).append(unshrunk)
            raise
        return new.standing

    def _is_unlisted(self, standing: Standing, case: Case, outcome: Outcome) -> bool:
        """A new fault must stay new as it shrinks. The baseline is asked about an old one only once it is shrunk."""
        return self._match(case, outcome, standing) is None and (
            standing is not Standing.NEW or self._standing(case, outcome) is Standing.NEW
        )

    def _finding(self, case: Case, outcome: Outcome) -> Finding:
        run, is_old = self.run, self._standing(case, outcome) is Standing.OLD
        outcome = outcome if is_old else self._pool.explained(case, outcome)
        finding = Finding(case, outcome, Pattern.of(case, outcome, run), row=self._result.name)
        if short := self._from_the_catalogue(case, outcome):
            finding = replace(finding, catalogued=short.catalogued)
        if is_old:
            return replace(finding, standing=Standing.OLD)
        n = 1 if finding.failure.kind is HANG else N_REPLAYS  # each hang takes a whole time-out
        replays = sum(run(case).failure is not None for _ in range(n)), n
        finding = replace(finding, replays=replays, pictures=(*self._level.pictures(case, outcome),))
        if finding.failure.kind is LOST_HIT:
            finding = with_cure(finding, self._pool)
        finding = self._devices.traced(finding)
        return self._baseline.settled(finding, self._pool, run) if self._baseline else finding

    def _from_the_catalogue(self, case: Case, outcome: Outcome) -> Finding | None:
        """The fault that the failure could be, with its own case, which must fail here too."""
        found = []
        for fault in catalogue_of(self._pool.target):
            if runs_on(self._pool.target, fault.backends) and (
                pattern := fault.explains(case, outcome, self._pool.run)
            ):
                with contextlib.suppress(UsageError, EngineError):  # its own model may not be had here
                    if (own := self._pool.run_once(fault.case)).failure:
                        found.append(
                            Finding(fault.case, own, pattern, row=self._result.name, catalogued=fault.citation)
                        )
        return max(found, key=lambda e: (e.case.ops == case.ops, len(e.pattern.ops), len(e.pattern.when)), default=None)

    def _list(self, new: Finding, listed: list[Finding]) -> None:
        """Of two findings that are one fault, the plainer stays."""
        for i, earlier in enumerate(listed):
            if self._explains(earlier, new):
                listed[i] = earlier.merged(new)
                return
        special = [earlier for earlier in listed if self._explains(new, earlier)]
        listed[:] = [*(each for each in listed if each not in special), functools.reduce(Finding.merged, special, new)]

    def _explains(self, general: Finding, special: Finding) -> bool:
        """Whether one is the other with extra steps."""
        kinds = general.pattern.kinds | special.pattern.kinds
        avoided = general.pattern.avoided(special.case)
        return (
            (len(kinds) == 1 or are_silent(kinds))
            and general.standing is special.standing
            and (general.catalogued == special.catalogued or not special.catalogued)
            and general.pattern.ops[-1:] == special.pattern.ops[-1:]
            and (general.pattern.message, general.pattern.flaky) == (special.pattern.message, special.pattern.flaky)
            and general.pattern.occurs_in(special.case)
            and (not self._pool.run(avoided).failure if avoided.ops != special.case.ops else _is_bare(special))
        )


def _rank(match: Known | Finding, case: Case) -> tuple[bool, int]:
    """One whose cause can be taken out comes first, and then the narrowest."""
    return match.pattern.avoided(case).ops != case.ops, len(match.pattern.ops)


def _is_old(match: Known | Finding) -> bool:
    return isinstance(match, Finding) and match.standing is not Standing.NEW


def _is_bare(finding: Finding) -> bool:
    return not finding.pattern.ops and not finding.pattern.batching
