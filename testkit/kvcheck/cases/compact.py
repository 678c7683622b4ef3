"""The short forms in a case file: a run of tokens, a range of sequences, and a block of operations that repeats."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from kvcheck.cases.fields import Number, read_fields
from kvcheck.errors import CaseError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31), "a whole number from 1"]

_SHORTEST_RUN, _FEWEST_REPEATS, _LONGEST_BLOCK = 24, 5, 12
_MOST_NUMBERS = 1_000_000


@dataclass(frozen=True)
class _Run:
    """Tokens that count up; or, with `below`, that are scattered as the generator's are."""

    count: Count
    first: Number = 0
    step: Number = 0
    below: Annotated[Count | None, "a whole number from 1"] = None

    def token(self, i: int) -> int:
        return self.first + i if self.below is None else (self.first + i * (self.step + i)) % self.below


def repeats(items: Sequence[T]) -> Iterator[tuple[Sequence[T], int]]:
    """Consecutive blocks, each with the number of times that it comes."""
    start = 0
    while start < len(items):
        counted = ((n, _times(items, start, n)) for n in range(1, _LONGEST_BLOCK + 1))
        n, times = max(((n, times) for n, times in counted if times >= _FEWEST_REPEATS), key=math.prod, default=(1, 1))
        yield items[start : start + n], times
        start += n * times


def _times(items: Sequence[T], start: int, n: int) -> int:
    block = items[start : start + n]
    return next(times for times in itertools.count(1) if items[start + times * n : start + times * n + n] != block)


def packed(data: Any) -> Any:
    """An operation's JSON, with its long runs and ranges in short."""
    if isinstance(data, dict):
        return {id_range(key): packed(value) for key, value in data.items()}
    if isinstance(data, list | tuple) and all(type(item) is int for item in data):
        return list(_runs(data))
    return data


def id_range(ids: str) -> str:
    """Five or more consecutive ids become the first and the last, as in 0-4."""
    if not re.fullmatch(r"\d+(,\d+){4,}", ids):
        return ids
    numbers = list(map(int, ids.split(",")))
    return f"{numbers[0]}-{numbers[-1]}" if all(b == a + 1 for a, b in itertools.pairwise(numbers)) else ids


def _runs(tokens: Sequence[int]) -> Iterator[Any]:
    start = 0
    while start < len(tokens):
        head = tokens[start : start + _SHORTEST_RUN]
        count, run = 0, _guess(head) if len(head) == _SHORTEST_RUN else None
        while run and start + count < len(tokens) and run.token(count) == tokens[start + count]:
            count += 1
        if run and count >= _SHORTEST_RUN:
            yield {"count": count, "first": run.first, **({"step": run.step, "below": run.below} if run.below else {})}
            start += count
        else:
            yield tokens[start]
            start += 1


def _guess(head: Sequence[int]) -> _Run:
    """In a scattered run, each second difference is 2, give or take a multiple of `below`."""
    if head[2] - head[1] == head[1] - head[0] == 1:
        return _Run(1, head[0])
    below = math.gcd(*(a - 2 * b + c - 2 for a, b, c in zip(head, head[1:], head[2:], strict=False))) or 1
    return _Run(1, head[0], (head[1] - head[0] - 1) % below, below)


class Unpacker:
    """For one file, whose short forms may not stand for more than fits in memory."""

    def __init__(self) -> None:
        self._left = _MOST_NUMBERS
        self.times = 1
        """How often what is unpacked next will be repeated."""

    def unpacked(self, data: Any) -> Any:
        if isinstance(data, dict):
            items = {self._ids(key): self.unpacked(value) for key, value in data.items()}
            if len(items) < len(data):
                raise CaseError("the same sequences are given twice")
            return items
        if isinstance(data, list):
            return [each for item in data for each in self._tokens(item)]
        return data

    def _ids(self, key: str) -> str:
        if not (match := re.fullmatch(r"(\d{1,10})-(\d{1,10})", key)):
            return key
        ids = range(int(match[1]), int(match[2]) + 1)
        self._spend(len(ids))
        return ",".join(map(str, ids)) or key

    def _tokens(self, item: Any) -> list[Any]:
        if not isinstance(item, dict):
            return [item]
        run = read_fields(_Run, item, "a run of tokens")
        if run.step and run.below is None:
            raise CaseError('a run of tokens with a "step" needs the key "below"')
        self._spend(run.count)
        return [run.token(i) for i in range(run.count)]

    def _spend(self, count: int) -> None:
        self._left -= count * self.times
        if self._left < 0:
            raise CaseError(f"the runs and ranges of a case may stand for {_MOST_NUMBERS:,} numbers at most")
