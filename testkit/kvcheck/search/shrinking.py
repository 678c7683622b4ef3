"""Shrinking a failing case, by edits to the case itself."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kvcheck.cases.case import Case, first_mistake, renamed, spliced
from kvcheck.cases.outcome import Kind, Outcome, Status
from kvcheck.levels import Level
from kvengine import EngineError

MOST_RUNS = 600
MOST_HANGS = 8
"""Of those that take a time-out to show."""


def shrink(
    case: Case,
    outcome: Outcome,
    run: Callable[[Case], Outcome],
    *,
    wanted: Callable[[Case, Outcome], bool],
    fixed: Collection[str],
    level: Level,
) -> tuple[Case, Outcome]:
    """A smaller case that fails with the same kind, and is `wanted`. Settings in `fixed` stay."""
    assert outcome.failure is not None
    kind, n_hangs = outcome.failure.kind, 0
    tried: set[str] = set()
    passes = [*level.openers, lambda case: _fewer_ops(case, outcome), _plainer_setup, *level.shortcuts]
    passes += [_lower_ids, _plainer_ops]
    improved = True
    while improved:
        improved = False
        for candidates in passes:
            position = 0  # after a success, carry on from the same place rather than retry what failed before it
            while candidate := next(itertools.islice(candidates(case), position, None), None):
                position += 1
                smaller = (*level.cost(candidate), *_size(candidate)) < (*level.cost(case), *_size(case))
                if repr(candidate) in tried or not smaller or not _valid(candidate, case, fixed):
                    continue
                if len(tried) >= MOST_RUNS or n_hangs >= MOST_HANGS:
                    return case, outcome
                tried.add(repr(candidate))
                start, failure = time.monotonic(), (result := run(candidate)).failure
                n_hangs += failure is not None and failure.kind is Kind.HANG and time.monotonic() > start + 0.5
                if failure and failure.kind is kind and not failure.flaky and wanted(candidate, result):
                    case, outcome, improved, position = candidate, result, True, position - 1
    return case, outcome


def _size(case: Case) -> tuple[int, ...]:
    n_labelled, n_settings = sum(bool(op.label()) for op in case.ops), len(case.model) + len(case.context.changed())
    sizes = map(sum, zip(*(op.size() for op in case.ops), strict=True))
    settings = (*case.model.values(), *case.context.changed().values())
    return len(case.ops), n_labelled, n_settings, *sizes, sum(value for value in settings if type(value) is int)


def _valid(candidate: Case, case: Case, fixed: Collection[str]) -> bool:
    settings = [{**each.model, **vars(each.context)} for each in (case, candidate)]
    if any(settings[0].get(name) != settings[1].get(name) for name in fixed) or first_mistake(candidate):
        return False
    try:
        candidate.build_model()
    except EngineError:
        return False
    return True


def _fewer_ops(case: Case, outcome: Outcome) -> Iterator[Case]:
    own = [step for step in outcome.steps if not step.probe]
    yield replace(case, ops=tuple(step.op for step in own if step.status in (Status.ACCEPTED, Status.FAILED)))
    yield replace(case, ops=tuple(step.op for step in own))
    for name in dict.fromkeys(op.name for op in case.ops):
        yield replace(case, ops=tuple(op for op in case.ops if op.name != name))
    for size in (8, 4, 2, 1):
        for start in range(0, len(case.ops) - size + 1, max(size // 2, 1)):
            yield spliced(case, start, start + size)
    if len(case.ops) <= 10:
        for i, j in itertools.combinations(range(len(case.ops)), 2):
            yield spliced(spliced(case, j, j + 1), i, i + 1)


def _plainer_setup(case: Case) -> Iterator[Case]:
    # Poison stays: without it, a read of undefined memory may fail in this run and pass in the next.
    changed, options = case.context.changed(), type(case.context)
    yield replace(case, model={}, context=options(**{key: changed[key] for key in changed if key == "poison"}))
    for name in case.model:
        yield replace(case, model={key: value for key, value in case.model.items() if key != name})
    for name in [name for name in changed if name != "poison"]:
        with contextlib.suppress(EngineError):
            yield replace(case, context=options(**{key: changed[key] for key in changed if key != name}))


def _lower_ids(case: Case) -> Iterator[Case]:
    for old in sorted({each for op in case.ops for each in op.ids()}, reverse=True):
        for new in range(min(old, 4)):
            yield renamed(case, {old: new})
            yield renamed(case, {old: new, new: old})


def _plainer_ops(case: Case) -> Iterator[Case]:
    return (spliced(case, i, i + 1, simpler) for i, op in enumerate(case.ops) for simpler in op.simpler())
