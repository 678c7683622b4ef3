"""Ways to shrink a memory case that edit several of its operations together."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kvcheck.cases.case import Case, renamed, spliced
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Load, RangeEdit, Relay, Save, SeqCp


def without_detours(case: Case) -> Iterator[Case]:
    """A copy or a load often only moves the fault to another sequence: without it, use the first one throughout."""
    for i, op in enumerate(case.ops):
        if isinstance(op, SeqCp):
            yield renamed(spliced(case, i, i + 1), {op.dst: op.src}, i)
        if isinstance(op, Load) and op.seq is not None:
            for j, save in enumerate(case.ops[:i]):
                if isinstance(save, Save) and save.slot == op.slot and save.seq is not None:
                    yield renamed(spliced(spliced(case, i, i + 1), j, j + 1), {op.seq: save.seq}, i - 1)
    in_one_slot = (replace(op, slot=0) if isinstance(op, Save | Load | Relay) else op for op in case.ops)
    yield replace(case, ops=tuple(in_one_slot))


def fewer_tokens(case: Case) -> Iterator[Case]:
    for i, op in decodes(case):
        for j, feed in enumerate(op.feeds[:8]):
            n = len(feed.tokens)
            variants = [feed._replace(tokens=feed.tokens[:m]) for m in (1, 2, n // 2, n - 8, n - 1) if 0 < m < n]
            variants += [feed._replace(start=None), *(feed._replace(seqs=(seq,)) for seq in feed.seqs[:8])]
            yield spliced(case, i, i + 1, replace(op, feeds=op.feeds[:j] + op.feeds[j + 1 :]))
            for variant in variants:
                yield from with_feed(case, i, j, variant)


def with_feed(case: Case, i: int, j: int, feed: Feed) -> Iterator[Case]:
    """In place of feed `j` of step `i`: as it is, and with later ranges following the positions that it loses."""
    op = case.ops[i]
    assert isinstance(op, Decode)
    smaller, old = replace(op, feeds=(*op.feeds[:j], feed, *op.feeds[j + 1 :])), op.feeds[j]
    yield spliced(case, i, i + 1, smaller)
    if lost := len(old.tokens) - len(feed.tokens) + (old.start or 0) - (feed.start or 0):
        yield spliced(case, i, len(case.ops), smaller, *(_lowered(each, lost) for each in case.ops[i + 1 :]))


def merged_decodes(case: Case) -> Iterator[Case]:
    for (i, first), (j, second) in itertools.pairwise(decodes(case)):
        feeds = {feed.seqs: feed for feed in first.feeds}
        for feed in second.feeds:
            earlier = feeds.get(feed.seqs)
            feeds[feed.seqs] = earlier._replace(tokens=earlier.tokens + feed.tokens) if earlier else feed
        yield spliced(spliced(case, j, j + 1), i, i + 1, Decode(tuple(feeds.values())))


def decodes(case: Case) -> list[tuple[int, Decode]]:
    return [(i, op) for i, op in enumerate(case.ops) if isinstance(op, Decode)]


def _lowered(op: Operation, by: int) -> Operation:
    """Later ranges must follow when the tokens before them go."""
    if not isinstance(op, RangeEdit):
        return op
    p0, p1 = (p - by if p is not None and p > by else p for p in (op.p0, op.p1))
    return replace(op, p0=p0, p1=p1)
