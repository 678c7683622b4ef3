"""A run's test of its own sight. Each control goes through all that a real failure would, and must come out as new."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvcheck.cases.cache_types import coarser
from kvcheck.cases.case import Case
from kvcheck.cases.control import Control
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.checks.blocks import WRONG_TOKENS
from kvcheck.checks.returns import HANG
from kvcheck.checks.shape import WRONG_SHAPE
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Standing
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import lower_bound
from kvcheck.levels import level_of
from kvcheck.oracle.choice import exact_model
from kvcheck.search.results import Fate, Result, fates_together
from kvcheck.search.triage import Triage
from kvcheck.workers.pool import Pool
from kvengine import EngineError, Model

_MOST_TRIES = 3
_SHARP = 1e-3
"""Under a tolerance up to this, no control is too small to show."""
_POSITIONAL = (Control.REMOVAL, Control.SHIFT, Control.FAR_TOKEN)
"""Whether these are faults depends on details that only an exact model tells."""


class Controls:
    """They take the model and options of the first drawn cases, for each cache type, until each has been caught."""

    def __init__(self, pool: Pool, triage: Triage, result: Result, blank: Case, fixed: Mapping[str, Any]) -> None:
        self._pool, self._triage, self._result, self._fixed = pool, triage, result, fixed
        self._level, self._blank = level_of(pool.target), blank
        self._tries: Counter[tuple[str, Control | None]] = Counter()
        self._met: set[tuple[Known, Control | None]] = set()

    def try_beside(self, drawn: Case) -> None:
        result, target = self._result, self._pool.target
        options = self._level.options_of(target, drawn)
        cache_type = coarser(options.get("cache_type", "f32"), options.get("cache_type_v"))
        fates = (result.controls or {}).get(cache_type, {})
        self._tries[cache_type, None] += 1
        if self._tries[cache_type, None] > 2 * _MOST_TRIES and Fate.CAUGHT in fates.values():
            return
        for case in self._level.controls(target, drawn):
            assert case.control is not None
            if (
                fates.get(case.control) in (Fate.CAUGHT, Fate.BLUNT, Fate.KNOWN)
                or self._tries[cache_type, case.control] >= _MOST_TRIES
            ):
                continue
            outcome = self._pool.run(case)
            self._tries[cache_type, case.control] += not outcome.unsupported
            if fate := self._fate(case, outcome):
                result.controls = fates_together(result.controls, {cache_type: {case.control: fate}})
            if outcome.failure:
                self._try_where_known(case, outcome)
        blunt = {name: [c for c in each if each[c] is Fate.BLUNT] for name, each in (result.controls or {}).items()}
        result.blunt = {name: tuple(controls) for name, controls in blunt.items() if controls}

    def _fate(self, case: Case, outcome: Outcome) -> Fate | None:
        """None if it was not carried out and judged, and so tells nothing."""
        if outcome.failure is None:
            return _unseen(case, outcome)
        kind, excuse = outcome.failure.kind, self._triage.excuse_for(case, outcome)
        if excuse is Standing.NEW and (kind.is_silent or kind in (WRONG_SHAPE, WRONG_TOKENS)):
            return Fate.CAUGHT
        sound = replace(case, control=None)
        without = outcome if outcome.failure.flaky else self._pool.run(sound)
        if without.failure:
            if without.failure.kind is not HANG and self._triage.excuse_for(sound, without) is Standing.NEW:
                self._triage.follow_up(sound, without)
            return Fate.HIDDEN
        if kind.is_fatal:  # no control asks anything of the target that could cause that
            return None
        if isinstance(excuse, Known):
            if not excuse.pattern.when and _can_blame(case):
                self._blame(excuse)
                return Fate.KNOWN
            return Fate.HIDDEN
        return Fate.CAUGHT if excuse is Standing.NEW else Fate.OLD

    def _try_where_known(self, case: Case, outcome: Outcome) -> None:
        """An entry that asks for some options excuses nothing in most cases, so the control goes to it."""
        for entry in self._result.known:
            would_fit = replace(entry.pattern, when={}).fits(case, outcome)
            if entry.pattern.when and would_fit and (entry, case.control) not in self._met:
                self._met.add((entry, case.control))
                moved = self._moved(case, entry)
                if any(self._excuses(entry, each) for each in moved if each.control is case.control):
                    # If cases as plain as these show its fault, no entry could be narrower.
                    twins = [replace(each, control=None) for each in moved]
                    if not any(entry.pattern.fits(twin, self._pool.run(twin)) for twin in twins):
                        self._blame(entry)

    def _excuses(self, entry: Known, case: Case) -> bool:
        outcome = self._pool.run(case)
        is_excused = bool(outcome.failure) and self._triage.excuse_for(case, outcome) == entry
        return is_excused and _can_blame(case) and not self._pool.run(replace(case, control=None)).failure

    def _moved(self, case: Case, entry: Known) -> list[Case]:
        """The controls with the options of the entry's own case and the settings that it needs, if the run allows."""
        target, own = self._pool.target, entry.case or case
        needed = {name: _a_value(wanted) for name, wanted in entry.pattern.when.items() if name != "memory"}
        given = {name: value for name, value in own.model.items() if name in needed} | own.context.changed()
        settings = needed | (given if entry.case else {})
        try:
            there = self._level.with_settings(
                target,
                replace(self._blank, context=own.context, self_replay=case.self_replay),
                settings | dict(self._fixed),
            )
            return [each for each in self._level.controls(target, there) if entry.pattern.occurs_in(each)]
        except (UsageError, EngineError):
            return []

    def _blame(self, entry: Known) -> None:
        if entry not in self._result.too_wide:
            self._result.too_wide.append(entry)


def _can_blame(case: Case) -> bool:
    """Whether a pass without the control means anything. Self-replay may repeat an edit, and with it a known fault."""
    return case.control not in _POSITIONAL or exact_model(case) is not None


def _unseen(case: Case, outcome: Outcome) -> Fate | None:
    is_whole = all(step.status is Status.ACCEPTED for step in outcome.steps)
    if outcome.unsupported or outcome.tally.n_near_ties or not is_whole:
        return None
    if any(not each.n_generated for each in outcome.served[:2]):  # the server had the right to refuse it
        return None
    if case.control is not Control.CUT and outcome.tally.tolerance > _SHARP:
        return Fate.BLUNT
    return None if case.control in _POSITIONAL and not isinstance(case.build_model(), Model) else Fate.PASSED


def _a_value(wanted: Any) -> Any:
    first = wanted[0] if isinstance(wanted, list) and wanted else wanted
    bound = lower_bound(first)
    return first if bound is None else bound + 1
