"""Sequences as rows of batched caches, which grow and shrink only at their end."""

import abc
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from kvcheck.cases.case import ContextOptions
from kvcheck.errors import UsageError
from kvcheck.ext.scripted.cache import Cache, Row
from kvcheck.ext.scripted.program import Dialect, Program
from kvengine import Batch, Refused
from kvengine.ext import HostArray

_COPY = -1
"""The sequence that holds a copy until it is sure to succeed."""


class AdapterError(UsageError):
    """A fault of kvcheck's own. It ends the run, so that it cannot pass for a finding."""


class _WrongShape(Exception):
    pass


_P = ParamSpec("_P")
_R = TypeVar("_R")


def _operation(method: Callable[Concatenate[Any, _P], _R]) -> Callable[Concatenate[Any, _P], _R]:
    """Only what the library raises may become a finding."""

    @functools.wraps(method)
    def guarded(self: Any, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return method(self, *arguments, **keywords)
        except Exception as error:
            if error is self.program.raised or isinstance(error, Refused | UsageError):
                raise
            raise AdapterError(f"kvcheck's own adapter failed in {method.__name__}: {error!r}") from error

    return guarded


class ScriptedSession(abc.ABC):
    def __init__(self, dialect: Dialect, model: Any, n_vocab: int, options: ContextOptions) -> None:
        self.program = Program(dialect, model=model)
        self._cacheless = dialect.cacheless
        self._n_vocab = n_vocab
        self._options = options
        self._caches: list[Cache] = []
        self._retired: list[Cache] = []
        """Those that have no sequence left, and can be emptied for a new one."""
        self._numbers = itertools.count()
        self._logits: dict[int, list[HostArray]] = {}

    @abc.abstractmethod
    def _feed(self, feeds: dict[int, list[int]]) -> None:
        """Run the model over each sequence's new tokens, calling `_took` after each pass."""

    @abc.abstractmethod
    def _keep_rows(self, cache: Cache, seqs: Collection[int]) -> None:
        """Give up every other row. At least one is kept."""

    @abc.abstractmethod
    def _can_rewind(self, cache: Cache, n: int) -> bool: ...

    @abc.abstractmethod
    def _rewind(self, cache: Cache, n: int) -> None: ...

    @_operation
    def forward(self, tokens: Sequence[int]) -> Any:
        return self.program.array(self._cacheless, tokens=list(tokens))

    @_operation
    def decode(self, batch: Batch) -> Any:
        feeds: dict[int, list[int]] = defaultdict(list)
        places = []
        for token, named in zip(batch.tokens, batch.seqs, strict=True):
            seqs = named if isinstance(named, tuple) else (named,)
            places.append((seqs[0], len(feeds[seqs[0]])))
            for seq in seqs:
                feeds[seq].append(int(token))
        self._logits = {seq: [] for seq in feeds}
        try:
            self._feed(dict(feeds))
        except _WrongShape as wrong:
            return wrong.args[0]
        wanted = places if batch.logits is None else itertools.compress(places, batch.logits)
        return np.array([self._logits[seq][i] for seq, i in wanted])

    @_operation
    def seq_rm(self, seq: int | None, p0: int | None, p1: int | None) -> None:
        lengths = {row.seq: len(row.tokens) for cache in self._caches for row in cache.rows if row.seq is not None}
        start = p0 or 0
        cuts = {s: n - start for s, n in lengths.items() if seq in (None, s) and start < n and (p1 is None or p1 >= n)}
        cache = None if seq is None else self._cache_of(seq)
        if cache and lengths.get(seq or 0) == start and self._can_rewind(cache, 0):  # as when every draft is accepted
            self._rewind(cache, 0)
            cache.n_recent = 0
        elif start:
            self._cut(cuts)
        else:
            self._drop(cuts)

    @_operation
    def seq_cp(self, src: int, dst: int, p0: int | None, p1: int | None) -> None:
        source = self._cache_of(src)
        length = len(source.rows[source.index(src)].tokens) if source else 0
        end = 0 if p0 else length if p1 is None else min(p1, length)
        if source is None or not end:
            self._drop([dst])
        elif src == dst:
            self._cut({dst: length - end} if end < length else {})
        elif end < length or not self._fork_in_place(source, src, dst):
            copy = self._copy(source, [src])
            copy.rename(src, _COPY)
            self._caches.append(copy)
            try:
                self._cut({_COPY: length - end} if end < length else {})
                self._drop([dst])
                copy.rename(_COPY, dst)
            finally:
                self._drop([_COPY])

    @_operation
    def seq_keep(self, seq: int) -> None:
        self._drop([other for other in range(self._options.n_seq_max) if other != seq])

    @_operation
    def clear(self) -> None:
        self._drop(range(self._options.n_seq_max))

    @_operation
    def save(self, seq: int | None) -> list[Cache]:
        if seq is None:
            return [self._store(cache, cache.seqs) for cache in self._caches]
        cache = self._cache_of(seq)
        return [self._store(cache, [seq])] if cache else []

    @_operation
    def load(self, seq: int | None, snapshot: list[Cache]) -> None:
        self._drop(range(self._options.n_seq_max) if seq is None else [seq])
        for stored in snapshot:
            self._caches.append(cache := self._restore(stored))
            if seq is not None:
                cache.rename(cache.seqs[0], seq)

    def _fork_in_place(self, cache: Cache, src: int, dst: int) -> bool:
        """Make `dst` a copy of `src` within its cache, if the library has a call for that."""
        return False

    def _store(self, cache: Cache, seqs: Collection[int]) -> Cache:
        return self._copy(cache, seqs)

    def _restore(self, stored: Cache) -> Cache:
        return self._copy(stored, stored.seqs)

    def _retire(self, cache: Cache) -> None:
        self._caches.remove(cache)
        self._retired.append(cache)

    def _copy(self, cache: Cache, seqs: Collection[int]) -> Cache:
        copy = replace(cache, name=self._new_name())
        self.program.run(f"{copy.name} = copy.deepcopy({cache.name})")
        if set(seqs) != set(cache.seqs):
            self._keep_rows(copy, seqs)
        return copy

    def _apart(self, cache: Cache, seqs: Collection[int]) -> Cache:
        """A cache in which these sequences, all of `cache`, are the only ones."""
        if set(seqs) == set(cache.seqs):
            return cache
        copy = self._copy(cache, seqs)
        self._drop(seqs)
        self._caches.append(copy)
        return copy

    def _drop(self, seqs: Collection[int]) -> None:
        for cache in list(self._caches):
            kept = [seq for seq in cache.seqs if seq not in seqs]
            if not kept:
                self._retire(cache)
            elif kept != cache.seqs:
                self._keep_rows(cache, kept)

    def _cut(self, cuts: dict[int, int]) -> None:
        """Take this many tokens off the end of each sequence, or off none."""
        together: dict[tuple[Cache | None, int], list[int]] = defaultdict(list)
        for seq, n in cuts.items():
            together[self._cache_of(seq), n].append(seq)
        plan = [(self._apart(cache, seqs), n) for (cache, n), seqs in together.items() if cache]
        if not all(self._can_rewind(cache, n) for cache, n in plan):
            raise Refused("this cache cannot go back that far")
        for cache, n in plan:
            self._rewind(cache, n)
            cache.width, cache.n_recent = cache.width - n, 0
            kept = frozenset(range(cache.width))
            cache.rows = [Row(row.seq, row.tokens[:-n], row.padding & kept) for row in cache.rows]

    def _took(self, cache: Cache, fed: Sequence[Sequence[int]], spans: Sequence[range]) -> None:
        """Note a pass that left `logits`. Each row was fed these tokens, of which those in its span are not padding."""
        logits, shape = self.program.array("logits"), (len(fed), len(fed[0]), self._n_vocab)
        if logits.shape != shape:
            self.program.expect(f'assert tuple(logits.shape) == {shape}, f"the logits have the shape {{logits.shape}}"')
            raise _WrongShape(logits[None] if logits.ndim == 2 else logits)
        rows = []
        for i, (row, span) in enumerate(zip(cache.rows, spans, strict=True)):
            rows.append(replace(row, tokens=(*row.tokens, *fed[i][span.start : span.stop])))
            if row.seq is not None and span:
                self._logits[row.seq].extend(logits[i, span.start : span.stop])
                part = "" if len(span) == shape[1] else f", {span.start}:{span.stop}"
                self.program.expect(f"check(logits[{i}{part}], {list(rows[-1].tokens)})")
        cache.rows = rows
        cache.width += shape[1]
        cache.n_recent += shape[1]

    def _cache_of(self, seq: int) -> Cache | None:
        return next((cache for cache in self._caches if seq in cache.seqs), None)

    def _new_name(self) -> str:
        return f"cache{next(self._numbers)}"
