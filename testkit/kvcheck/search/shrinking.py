"""Shrinking a failing case, by edits to the case itself."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kvcheck.cases.case import Case, first_mistake, renamed, spliced
from kvcheck.cases.compact import repeats
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.checks.returns import HANG
from kvcheck.errors import OutOfTime
from kvcheck.levels import Level
from kvengine import EngineError

MOST_RUNS = 600
MOST_WORK = 400_000
"""Operations and tokens, over all runs. Only a large case gets there before `MOST_RUNS`."""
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
    kind, n_hangs, work = outcome.failure.kind, 0, 0
    tried: set[str] = set()
    passes = [lambda case: _without_idle(case, outcome), *level.openers, _fewer_ops, _plainer_setup, *level.shortcuts]
    passes += [_lower_ids, _plainer_ops]
    improved = True
    while improved:
        improved = False
        for candidates in passes:
            position, waiting = 0, iter(candidates(case))
            while candidate := next(waiting, None):
                position += 1
                smaller = (*level.cost(candidate), *_size(candidate)) < (*level.cost(case), *_size(case))
                if not smaller or repr(candidate) in tried or not is_valid(candidate, case, fixed):
                    continue
                if len(tried) >= MOST_RUNS or work >= MOST_WORK or n_hangs >= MOST_HANGS:
                    return case, outcome
                tried.add(repr(candidate))
                work += sum(1 + op.size()[0] for op in candidate.ops)
                try:
                    start, failure = time.monotonic(), (result := run(candidate)).failure
                except OutOfTime:  # the caller meets it again
                    return case, outcome
                n_hangs += failure is not None and failure.kind is HANG and time.monotonic() > start + 0.5
                if failure and failure.kind is kind and not failure.flaky and wanted(candidate, result):
                    case, outcome, improved, position = candidate, result, True, position - 1
                    waiting = itertools.islice(candidates(case), position, None)  # do not retry what came before
    return case, outcome


def _size(case: Case) -> tuple[int, ...]:
    n_labelled, n_settings = sum(bool(op.label()) for op in case.ops), len(case.model) + len(case.context.changed())
    sizes = map(sum, zip(*(op.size() for op in case.ops), strict=True))
    settings = (*case.model.values(), *case.context.changed().values())
    return len(case.ops), n_labelled, n_settings, *sizes, sum(value for value in settings if type(value) is int)


def is_valid(candidate: Case, case: Case, fixed: Collection[str]) -> bool:
    """Whether it can stand in for the case."""
    settings = [{**each.model, **vars(each.context)} for each in (case, candidate)]
    if any(settings[0].get(name) != settings[1].get(name) for name in fixed) or first_mistake(candidate):
        return False
    try:
        candidate.build_model()
    except EngineError:
        return False
    return True


def _without_idle(case: Case, outcome: Outcome) -> Iterator[Case]:
    own = [step for step in outcome.steps if not step.probe]
    yield replace(case, ops=tuple(step.op for step in own if step.status in (Status.ACCEPTED, Status.FAILED)))
    yield replace(case, ops=tuple(step.op for step in own))


def _fewer_ops(case: Case) -> Iterator[Case]:
    """A block that repeats counts as one."""
    for name in dict.fromkeys(op.name for op in case.ops):
        yield replace(case, ops=tuple(op for op in case.ops if op.name != name))
    edges = [0, *itertools.accumulate(len(block) * times for block, times in repeats(case.ops))]
    for size in (32, 8, 4, 2, 1):
        for start in range(0, len(edges) - size, max(size // 2, 1)):
            yield spliced(case, edges[start], edges[start + size])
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
