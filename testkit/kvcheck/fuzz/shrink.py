"""Shrinking a failing case, by edits to the case itself."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.ops import Decode, Feed, Load, Op, Save, SeqAdd, SeqCp, SeqDiv, SeqRm, seqs_named
from kvcheck.cases.outcome import Kind, Outcome, Status
from kvcheck.fuzz.patterns import Pattern
from kvengine import EngineError

MOST_RUNS = 600
MOST_HANGS = 8
"""Each takes a whole time-out."""


def shrink(
    case: Case, outcome: Outcome, run: Callable[[Case], Outcome], fixed: Collection[str], seen: Sequence[Pattern]
) -> tuple[Case, Outcome]:
    """A smaller case that fails in the same way, and not as one of the `seen` patterns. Settings in `fixed` stay."""
    assert outcome.failure is not None
    kind, n_hangs = outcome.failure.kind, 0
    tried: set[str] = set()
    passes = (_fewer_ops, _plainer_setup, _fewer_tokens, _fewer_sequences, _plainer_ops, _merged_decodes)
    improved = True
    while improved:
        improved = False
        for candidates in passes:
            position = 0  # after a success, carry on from the same place rather than retry what failed before it
            while candidate := next(itertools.islice(candidates(case, outcome), position, None), None):
                position += 1
                if repr(candidate) in tried or _size(candidate) >= _size(case) or not _valid(candidate, case, fixed):
                    continue
                if len(tried) >= MOST_RUNS or n_hangs >= MOST_HANGS:
                    return case, outcome
                tried.add(repr(candidate))
                result = run(candidate)
                n_hangs += result.failure is not None and result.failure.kind is Kind.HANG
                failure = result.failure
                if failure and failure.kind is kind and not any(pattern.fits(candidate, failure) for pattern in seen):
                    case, outcome, improved, position = candidate, result, True, position - 1
    return case, outcome


def _size(case: Case) -> tuple[int, ...]:
    feeds = [feed for op in case.ops if isinstance(op, Decode) for feed in op.feeds]
    numbers = [value for op in case.ops for value in vars(op).values() if type(value) is int]
    return (
        len(case.ops),
        sum(op.name != Decode.name for op in case.ops),
        len(case.model) + len(case.context.changed()),
        sum(len(feed.tokens) * len(feed.seqs) + (feed.start is not None) for feed in feeds),
        sum(op.logits != "all" or op.interleave for op in case.ops if isinstance(op, Decode)),
        sum(abs(number) + 1 for number in numbers) + sum(sum(feed.seqs) for feed in feeds),
        sum(token != i + 1 for feed in feeds for i, token in enumerate(feed.tokens)),
    )


def _valid(candidate: Case, case: Case, fixed: Collection[str]) -> bool:
    settings = [{**each.model, **vars(each.context)} for each in (case, candidate)]
    if any(settings[0].get(name) != settings[1].get(name) for name in fixed):
        return False
    saved = set()
    for op in candidate.ops:
        if isinstance(op, Save):
            saved.add(op.slot)
        if isinstance(op, Load) and op.slot not in saved:
            return False
        if isinstance(op, Decode) and len({feed.seqs for feed in op.feeds}) < len(op.feeds):
            return False
    try:
        candidate.build_model()
    except EngineError:
        return False
    return True


def _with(case: Case, start: int, stop: int, *ops: Op) -> Case:
    return replace(case, ops=(*case.ops[:start], *ops, *case.ops[stop:]))


def _fewer_ops(case: Case, outcome: Outcome) -> Iterator[Case]:
    own = [step for step in outcome.steps if not step.probe]
    yield replace(case, ops=tuple(step.op for step in own if step.status in (Status.ACCEPTED, Status.FAILED)))
    yield replace(case, ops=tuple(step.op for step in own))
    for name in dict.fromkeys(op.name for op in case.ops):
        yield replace(case, ops=tuple(op for op in case.ops if op.name != name))
    for size in (8, 4, 2, 1):
        for start in range(0, len(case.ops) - size + 1, max(size // 2, 1)):
            yield _with(case, start, start + size)
    # A copy or a load often only moves the fault to another sequence: without it, use the first one throughout.
    for i, op in enumerate(case.ops):
        if isinstance(op, SeqCp):
            yield _renamed(_with(case, i, i + 1), {op.dst: op.src}, i)
        if isinstance(op, Load) and op.seq is not None:
            for j, save in enumerate(case.ops[:i]):
                if isinstance(save, Save) and save.slot == op.slot and save.seq is not None:
                    yield _renamed(_with(_with(case, i, i + 1), j, j + 1), {op.seq: save.seq}, i - 1)
    if len(case.ops) <= 10:
        for i, j in itertools.combinations(range(len(case.ops)), 2):
            yield _with(_with(case, j, j + 1), i, i + 1)


def _plainer_setup(case: Case, outcome: Outcome) -> Iterator[Case]:
    # Poison stays: without it, a read of undefined memory may fail in this run and pass in the next.
    changed = case.context.changed()
    yield replace(case, model={}, context=ContextOptions(poison=case.context.poison))
    for name in case.model:
        yield replace(case, model={key: value for key, value in case.model.items() if key != name})
    for name in [name for name in changed if name != "poison"]:
        try:
            yield replace(case, context=ContextOptions(**{key: changed[key] for key in changed if key != name}))
        except EngineError:
            continue


def _fewer_tokens(case: Case, outcome: Outcome) -> Iterator[Case]:
    for i, op in enumerate(case.ops):
        if not isinstance(op, Decode):
            continue
        for j, feed in enumerate(op.feeds):
            n = len(feed.tokens)
            variants = [feed._replace(tokens=feed.tokens[:m]) for m in (1, 2, n // 2, n - 8, n - 1) if 0 < m < n]
            variants += [feed._replace(start=None), *(feed._replace(seqs=(seq,)) for seq in feed.seqs)]
            if len(op.feeds) > 1:
                yield _with(case, i, i + 1, replace(op, feeds=op.feeds[:j] + op.feeds[j + 1 :]))
            for variant in variants:
                smaller = _with(case, i, i + 1, replace(op, feeds=(*op.feeds[:j], variant, *op.feeds[j + 1 :])))
                yield smaller
                if lost := n - len(variant.tokens) + (feed.start or 0) - (variant.start or 0):
                    yield replace(smaller, ops=(*smaller.ops[: i + 1], *(_lowered(o, lost) for o in case.ops[i + 1 :])))


def _lowered(op: Op, by: int) -> Op:
    """Later ranges must follow when the tokens before them go."""
    if not isinstance(op, SeqRm | SeqCp | SeqAdd | SeqDiv):
        return op
    p0, p1 = (p - by if p is not None and p > by else p for p in (op.p0, op.p1))
    return replace(op, p0=p0, p1=p1)


def _fewer_sequences(case: Case, outcome: Outcome) -> Iterator[Case]:
    for old in sorted({seq for op in case.ops for seq in seqs_named(op)}, reverse=True):
        for new in range(min(old, 4)):
            yield _renamed(case, {old: new})
            yield _renamed(case, {old: new, new: old})


def _renamed(case: Case, names: dict[int, int], start: int = 0) -> Case:
    def rename(op: Op) -> Op:
        if isinstance(op, Decode):
            feeds = (f._replace(seqs=tuple(sorted({names.get(seq, seq) for seq in f.seqs}))) for f in op.feeds)
            return replace(op, feeds=tuple(feeds))
        changes: dict[str, Any] = {k: names.get(v, v) for k, v in vars(op).items() if k in ("seq", "src", "dst")}
        return replace(op, **changes)

    return replace(case, ops=(*case.ops[:start], *map(rename, case.ops[start:])))


def _plainer_ops(case: Case, outcome: Outcome) -> Iterator[Case]:
    yield replace(case, ops=tuple(replace(op, slot=0) if isinstance(op, Save | Load) else op for op in case.ops))
    for i, op in enumerate(case.ops):
        if isinstance(op, Decode):
            yield _with(case, i, i + 1, Decode(op.feeds))
            feeds = tuple(feed._replace(tokens=tuple(range(1, len(feed.tokens) + 1))) for feed in op.feeds)
            yield _with(case, i, i + 1, replace(op, feeds=feeds))
            continue
        for field in dataclasses.fields(op):
            value = getattr(op, field.name)
            if value is not None and field.name in ("p0", "p1", "delta", "d", "cut"):
                simpler = [None] if field.name in ("p0", "p1") else [0] if field.name == "cut" else []
                for new in (*simpler, 1, value // 2, value - (1 if value > 0 else -1)):
                    change: dict[str, Any] = {field.name: new}
                    yield _with(case, i, i + 1, replace(op, **change))


def _merged_decodes(case: Case, outcome: Outcome) -> Iterator[Case]:
    decodes = [(i, op) for i, op in enumerate(case.ops) if isinstance(op, Decode)]
    for (i, first), (j, second) in itertools.pairwise(decodes):
        feeds: dict[tuple[int, ...], Feed] = {feed.seqs: feed for feed in first.feeds}
        for feed in second.feeds:
            earlier = feeds.get(feed.seqs)
            feeds[feed.seqs] = earlier._replace(tokens=earlier.tokens + feed.tokens) if earlier else feed
        yield _with(_with(case, j, j + 1), i, i + 1, Decode(tuple(feeds.values())))
