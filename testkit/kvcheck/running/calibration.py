"""Telling a model that the target computes differently from a cache that is wrong, at either level.

The same tokens go in by each way that the target has. If none agrees with the oracle, the arithmetic is said to differ
only on evidence that no cache can cause: a first token that is off, a pass without a cache that is off alike, or a
named setting. That is one which the target says it hard-codes, or one of the attention's arithmetic without which it
agrees. Anything else is a finding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from kvcheck.cases.case import PATH_SETTINGS, Case
from kvcheck.cases.outcome import Failure, Outcome
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.tolerance import OVER_FIRST_TOKENS
from kvcheck.running.guard import aside
from kvcheck.running.remembering import once
from kvcheck.running.trial import FIRST_TOKENS, Trial, WayIn
from kvengine import ModelError

_NOTICEABLE = 0.25
"""Of the tolerance. Plain rounding leaves a first token well under that."""


def calibrated(trial: Trial) -> Outcome:
    """Run it. If its logits are wrong because the target computes the model differently, self-replay judges instead."""
    outcome = trial.finished()
    causes = other_arithmetic(trial, outcome.failure)
    if causes is None:
        return outcome
    again = type(trial)(trial.target, replace(trial.case, self_replay=True), explain=trial.explain, watch=trial.watch)
    outcome = again.finished()
    unsupported = outcome.unsupported and f"the target computes this model differently: {outcome.unsupported}"
    return replace(outcome, other_arithmetic=causes, unsupported=unsupported)


def other_arithmetic(trial: Trial, failure: Failure | None) -> tuple[str, ...] | None:
    """None unless the target's arithmetic accounts for the failure. Else the settings, if any, that make it differ."""
    if failure is None or failure.kind is not WRONG_LOGITS or trial.shares_arithmetic or not exact_model(trial.case):
        return None
    if trial.case.exact:
        return None
    plain = trial.plain_case()
    with aside(trial.watch):
        return once(trial.target, plain.build_model(), plain.context, lambda: _calibrate(trial, plain))


def _calibrate(trial: Trial, plain: Case) -> tuple[str, ...] | None:
    departures = []
    for way, outcome in _tried(trial, plain):
        if _agrees(outcome):
            return None
        if outcome.failure and outcome.failure.kind is WRONG_LOGITS:
            departures.append((way, outcome.failure))
    if not departures:
        return None
    latest = max((failure for _, failure in departures), key=lambda failure: failure.pos or 0)
    hparams = vars(getattr(plain.build_model(), "hparams", plain))
    if unpinned := [name for name, value in trial.pins.items() if hparams.get(name, value) != value]:
        return tuple(unpinned)
    others = _without_each_setting(plain)
    causes = {name: other for name, other in others if any(_agrees(each) for _, each in _tried(trial, other))}
    differs = (
        any(way.is_cacheless and _are_alike(failure, latest) for way, failure in departures)
        or any(_differ_in_scores_alone(other, plain) for other in causes.values())
        or _first_tokens_are_off(trial, plain, latest)
    )
    return tuple(causes) if differs else None


def _tried(trial: Trial, plain: Case) -> Iterator[tuple[WayIn, Outcome]]:
    return ((way, trial.another(way.case, way.target)) for way in trial.ways_in(plain))


def _are_alike(one: Failure, other: Failure) -> bool:
    return one.pos == other.pos and math.isclose(one.error or 0, other.error or 0, rel_tol=0.5)


def _first_tokens_are_off(trial: Trial, plain: Case, departure: Failure) -> bool:
    """Past the tolerance, or so near the departure's size that the same cause will do for both."""
    n_vocab = plain.build_model().n_vocab
    for token in FIRST_TOKENS:
        outcome = trial.another(replace(plain, ops=(trial.reading((token % n_vocab,)),)))
        if outcome.failure:
            return outcome.failure.kind is WRONG_LOGITS and math.isfinite(outcome.failure.error or 0)
        if outcome.tally.ratio > _NOTICEABLE and OVER_FIRST_TOKENS * outcome.tally.ratio >= departure.ratio:
            return True
    return False


def _agrees(outcome: Outcome) -> bool:
    is_whole = not outcome.unsupported and outcome.sent == outcome.steps
    return is_whole and not outcome.failure and outcome.tally.n_decodes > 0


def _without_each_setting(plain: Case) -> Iterator[tuple[str, Case]]:
    for name in [name for name in plain.model if name not in (*PATH_SETTINGS, "seed")]:
        other = replace(plain, model={key: value for key, value in plain.model.items() if key != name})
        try:
            other.build_model()
        except ModelError:
            continue
        yield name, other


def _differ_in_scores_alone(one: Case, other: Case) -> bool:
    """Whether the two models keep the same things, and weigh them differently. A size may well hide a cache's fault."""
    specs = [case.build_model().memory_spec for case in (one, other)]
    kept = [[replace(each, rope=None, scale=1, softcap=None, slopes=None) for each in spec.attention] for spec in specs]
    return specs[0].attention != specs[1].attention and kept[0] == kept[1] and specs[0].states == specs[1].states
