"""What the baseline offers, and the new build no longer does. No case that is drawn for the new build has it."""

import itertools

from kvcheck.cases.case import Case
from kvcheck.cases.operation import KINDS
from kvcheck.errors import UsageError
from kvcheck.generate.choices import SeededChoices
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of, option_names, with_only
from kvcheck.protocols.declarations import EXAMPLES, AnyTarget
from kvcheck.search.baseline import Baseline
from kvengine import EngineError

_ENOUGH = 5


def only_in_baseline(target: AnyTarget, baseline: Baseline, recipe: Recipe, seed: int) -> list[Case]:
    """A few cases with such calls, or such values of options. An option that has gone may only have a new name."""
    level, old = level_of(target), baseline.pool.target
    try:
        ours, theirs = level.survey(target, recipe), level.survey(old, recipe)
    except (UsageError, EngineError):
        return []
    calls = baseline.lost_calls = (set(theirs.calls) - set(ours.calls)) & KINDS.keys()
    values = {(name, value) for name in ours.options for value in theirs.options.get(name, ())}
    values -= {(name, value) for name in ours.options for value in ours.options[name]}

    def has_any(case: Case) -> bool:
        return any(op.name in calls for op in case.ops) or not values.isdisjoint(vars(case.context).items())

    drawn = (level.draw(old, recipe, SeededChoices(seed, i)) for i in range(EXAMPLES if calls or values else 0))
    return [with_only(case, option_names(target, case)) for case in itertools.islice(filter(has_any, drawn), _ENOUGH)]
