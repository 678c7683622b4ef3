"""The first stage: replaying the catalogue, so that a fault which comes back is caught at once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import PATH_SETTINGS, Case
from kvcheck.errors import UsageError
from kvcheck.findings.catalogue import CataloguedFault, catalogue_of
from kvcheck.findings.finding import Standing
from kvcheck.findings.known import Known, runs_on
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.protocols.setup import suited
from kvcheck.search.intake import Intake
from kvcheck.search.options import Stage
from kvcheck.search.results import Sighting
from kvengine import EngineError


def faults_to_replay(target: object, recipe: Recipe) -> list[CataloguedFault]:
    """Of any architecture. None are about a model of the user's, and those of a quirk wait for a strict run."""
    if recipe.fixed.keys() & PATH_SETTINGS:
        return []
    faults = [fault for fault in catalogue_of(target) if runs_on(target, fault.backends)]
    return [fault for fault in faults if recipe.strict or not fault.case.strict]


def recheck(intake: Intake, faults: Sequence[CataloguedFault], recipe: Recipe) -> Iterator[None]:
    """Yields after each fault that is still waiting."""
    sightings = intake.result.catalogue
    for fault in faults:
        sightings.setdefault(fault.citation.name, Sighting.WAITING)
    for fault in faults:
        if sightings[fault.citation.name] is Sighting.WAITING:
            sightings[fault.citation.name] = _sighting(intake, fault, recipe)
            yield


def _sighting(intake: Intake, fault: CataloguedFault, recipe: Recipe) -> Sighting:
    pool, triage, result = intake.pool, intake.triage, intake.result
    if (case := _as_asked(pool.target, fault.case, recipe)) is None:
        return Sighting.CANNOT_RUN
    outcome = triage.run(case, once=True)
    if not outcome.failure:
        intake.look_for_a_fix(case, outcome, as_it_is=True)
        is_whole = not outcome.unsupported and all(step in outcome.sent for step in outcome.steps if not step.probe)
        return Sighting.PASSES if is_whole else Sighting.CANNOT_RUN
    if isinstance(excuse := triage.excuse_for(case, outcome), Known):
        return Sighting.KNOWN
    n_findings, n_excused, triage.stage = len(result.findings), result.n_excused, Stage.CATALOGUE
    # Any other fault that its case runs into is shrunk like a drawn one.
    triage.follow_up(case, outcome, as_it_is=fault.explains(case, outcome, pool.run) is not None)
    result.n_excused = n_excused  # these cases are meant to fail
    is_new = len(result.findings) > n_findings or (excuse is Standing.NEW and bool(result.findings))
    return Sighting.FAILS if is_new or not intake.baseline else Sighting.OLD


def _as_asked(target: object, case: Case, recipe: Recipe) -> Case | None:
    """With the run's settings. None if there is no such model here."""
    try:
        case = level_of(target).with_settings(target, suited(case, target), recipe.fixed)
        case.build_model()
    except (UsageError, EngineError):
        return None
    return replace(case, self_replay=case.self_replay or recipe.self_replay)
