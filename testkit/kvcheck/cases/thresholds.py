"""Shrinking the sizes in a memory case, so that a finding names the size at which the fault begins."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ContextOptions, renamed, spliced
from kvcheck.cases.compact import repeats
from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.shortcuts import decodes, with_feed
from kvengine import EngineError

_SMALL = 16
"""The plain passes bring a number down from here."""


def lesser(n: int) -> list[int]:
    """Much less first, then ever nearer. Taking the first that still fails, again and again, is a bisection."""
    size = abs(n)
    power = 2 ** max((size - 2).bit_length() - 1, 0)  # most thresholds are at one, or just past it
    sizes = (size // 16, size // 2, power - 1, power, power + 1, *(size - (size >> i) for i in range(2, 32)), size - 1)
    return [each if n > 0 else -each for each in dict.fromkeys(sizes) if 0 < each < size]


def fewer_repeats(case: Case) -> Iterator[Case]:
    start = 0
    for block, times in repeats(case.ops):
        stop = start + len(block) * times
        if times > 1:
            yield spliced(case, start, stop)
            if merged := _in_one_batch(case.ops[start:stop]):
                yield spliced(case, start, stop, merged)
            for i in range(len(block)) if len(block) > 1 else ():
                yield spliced(case, start, stop, *(*block[:i], *block[i + 1 :]) * times)
            yield from (spliced(case, start, stop, *(*block,) * fewer) for fewer in lesser(times))
        start = stop


def _in_one_batch(ops: Sequence[Operation]) -> Decode | None:
    feeds = [feed for op in ops if isinstance(op, Decode) for feed in op.feeds]
    if len(feeds) != len(ops) or len({feed.seqs for feed in feeds}) > 1:
        return None
    return Decode((feeds[0]._replace(tokens=tuple(token for feed in feeds for token in feed.tokens)),))


def shorter_prompts(case: Case) -> Iterator[Case]:
    """By halves alone: the exact length can wait until the other steps have gone."""
    for i, op in decodes(case):
        for j, feed in enumerate(op.feeds):
            for n in lesser(len(feed.tokens))[:2] if len(feed.tokens) > 8 * _SMALL else ():
                yield from with_feed(case, i, j, feed._replace(tokens=feed.tokens[:n]))


def smaller_crowds(case: Case) -> Iterator[Case]:
    """Fewer sequences: without those from some id on, but for the last, which takes that id."""
    ids = sorted({seq for op in case.ops for seq in op.ids()})
    for n in lesser(len(ids) - 1) if len(ids) > _SMALL // 2 else ():
        ops = tuple(rest for op in case.ops for rest in _without(op, set(ids[n:-1])))
        fewer = renamed(replace(case, ops=ops), {ids[-1]: ids[n]})
        with contextlib.suppress(EngineError):  # a cache that is sized by the sequences has to shrink with them
            yield replace(fewer, context=replace(case.memory_options, n_seq_max=ids[n] + 1))
        yield fewer


def _without(op: Operation, seqs: set[int]) -> list[Operation]:
    if not isinstance(op, Decode):
        return [op] if seqs.isdisjoint(op.ids()) else []
    feeds = [feed._replace(seqs=kept) for feed in op.feeds if (kept := tuple(s for s in feed.seqs if s not in seqs))]
    return [replace(op, feeds=tuple(feeds))] if feeds else []


def lower_numbers(case: Case) -> Iterator[Case]:
    for i, decode in decodes(case):
        for j, feed in enumerate(decode.feeds):
            variants = [feed._replace(tokens=feed.tokens[:n]) for n in _if_large(len(feed.tokens))]
            for variant in (*variants, *(feed._replace(start=start) for start in _if_large(feed.start))):
                yield from with_feed(case, i, j, variant)
    for i, op in enumerate(case.ops):
        for name in [name for name in vars(op) if name not in ("seq", "src", "dst")]:
            yield from (spliced(case, i, i + 1, replace(op, **{name: n})) for n in _if_large(getattr(op, name)))
    highest = max((seq for op in case.ops for seq in op.ids()), default=0)
    yield from (renamed(case, {highest: seq}) for seq in (lesser(highest) if highest > 4 else ()))
    yield from (replace(case, model={**case.model, "window": n}) for n in _if_large(case.model.get("window")))
    for option in dataclasses.fields(ContextOptions):
        value, usual = getattr(case.memory_options, option.name), option.default
        for n in lesser(value) if type(value) is int and type(usual) is int and value > max(usual, 4) else ():
            with contextlib.suppress(EngineError):
                lower: dict[str, Any] = {option.name: n}
                yield replace(case, context=replace(case.memory_options, **lower))


def _if_large(value: object) -> list[int]:
    return lesser(value) if type(value) is int and abs(value) > _SMALL else []
