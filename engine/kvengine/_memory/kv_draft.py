"""Edits to a KV cache: slot search, sharing, deferred rotation and window eviction."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from kvengine._backends.base import HostArray, to_backend
from kvengine._errors import BadState, HistoryLost, MemoryFull
from kvengine._graph.storage import Storage
from kvengine._memory.cells import GONE, NO_CELLS, Cells, distinct, saved_rows, without_first, write_rows
from kvengine._memory.part import Run
from kvengine._memory.rotation import Rotation
from kvengine._spec.memory import Window

_NO_MASK = np.empty((0, 0), np.float32)


class _Cache(Protocol):
    name: str
    window: Window | None
    n_rollback: int
    cells: Cells
    pending: HostArray
    tables: dict[Rotation, str]
    slopes: dict[str, HostArray]

    def tensors(self) -> Sequence[Storage]: ...
    def rotate_keys(self, cells: HostArray, deltas: HostArray) -> None: ...


class KVDraft:
    def __init__(self, cache: _Cache, positions: Sequence[tuple[int, ...]]) -> None:
        self._cache = cache
        self._positions = positions
        self._cells = cache.cells.draft()
        self._pending = cache.pending.copy()
        self._jobs: list[Callable[[], None]] = []

    def apply(self) -> None:
        self._cache.cells, self._cache.pending = self._cells, self._pending
        for job in self._jobs:
            job()

    def append(self, runs: Sequence[Run]) -> Mapping[str, HostArray]:
        self._catch_up()
        new = []
        for run in runs:
            new.append(self._find_room(run.seqs[0], len(run.rows)))
            for seq in run.seqs:
                self._cells.extend(seq, new[-1])
        name = self._cache.name
        inputs = {
            f"{name}.new": np.concatenate(new) if len(new) > 1 else new[0],
            **self._visibility(runs),
            **self._cache.slopes,
        }
        positions = [position for run in runs for position in run.positions]
        has_patches = any(run.places for run in runs)
        places = [place for run in runs for place in run.places or [(0, 0)] * len(run.rows)] if has_patches else ()
        for rotation, table in self._cache.tables.items():
            inputs[table] = rotation.table(positions, places)
            inputs[f"{table}.partner"] = rotation.partner
        return inputs

    def remove(self, seq: int, span: slice) -> None:
        self._cells.remove(seq, span)
        self._require_view(seq)

    def copy(self, src: int, dst: int, span: slice) -> None:
        cells = self._cells.of[src][span].copy()
        if self._cells.stream(src) != self._cells.stream(dst):
            self._cells.assign(dst, NO_CELLS)
            held = cells != GONE
            cells[held] = self._duplicate(dst, cells[held])
        self._cells.assign(dst, cells)
        self._require_view(dst)

    def move(self, seq: int, deltas: HostArray) -> None:
        self._require_view(seq)
        if not self._cache.tables:
            return  # without rotation, a cell does not depend on its position
        if self._shared(seq, deltas).sum() > len(self._cells.free(self._cells.stream(seq))):
            self._evict(self._cells.stream(seq))
        cells, shared = self._cells.of[seq].copy(), self._shared(seq, deltas)
        if shared.any():
            cells[shared] = self._duplicate(seq, cells[shared])
            self._cells.assign(seq, cells)
        held = cells != GONE
        self._pending[cells[held]] += deltas[held]

    def load(self, seqs: Sequence[int], saved: Mapping[str, HostArray]) -> None:
        tensors = self._cache.tensors()
        rows = dict(zip(seqs, saved_rows(saved, [len(self._positions[seq]) for seq in seqs], tensors), strict=True))
        pending = saved.get("pending")
        if pending is None or pending.dtype != np.int64 or pending.shape != saved[tensors[0].name].shape[:1]:
            raise BadState("the saved state's pending shifts do not match its cells")
        for seq in seqs:
            self._cells.assign(seq, NO_CELLS)
        for stream in sorted({self._cells.stream(seq) for seq in seqs}):
            members = [seq for seq in seqs if self._cells.stream(seq) == stream]
            wanted = [rows[seq] for seq in members]
            if len(distinct(wanted)) > len(self._cells.free(stream)):
                wanted = [without_first(rows[seq], self._n_expired(seq)) for seq in members]
            used, cells = self._cells.place(members, wanted, self._find_room(members[0], len(distinct(wanted))))
            self._pending[cells] = pending[used]
            self._jobs.append(partial(write_rows, tensors, saved, used, cells))
        for seq in seqs:
            self._require_view(seq)

    def _catch_up(self) -> None:
        """Queue the rotation of every moved key."""
        if np.count_nonzero(self._pending):
            moved = ((self._pending != 0) & (self._cells.n_users[:-1] > 0)).nonzero()[0]
            if len(moved):
                self._jobs.append(partial(self._cache.rotate_keys, moved, self._pending[moved]))
            self._pending[:] = 0

    def _visibility(self, runs: Sequence[Run]) -> dict[str, HostArray]:
        """The cells that the micro-batch attends over, and which token sees which."""
        name = self._cache.name
        firsts = [bisect_left(self._positions[run.seqs[0]], self._horizon(run.start)) for run in runs]
        views = [self._cells.of[run.seqs[0]][first:] for run, first in zip(runs, firsts, strict=True)]
        n_tokens = sum(len(run.rows) for run in runs)
        if n_tokens == 1 and not self._cache.slopes:
            return {f"{name}.seen": views[0], f"{name}.mask": _NO_MASK}

        seen = distinct(views)
        mask = np.full((n_tokens, len(seen)), -np.inf, np.float32)
        distances = np.zeros_like(mask) if self._cache.slopes else _NO_MASK
        row = 0
        for run, first, view in zip(runs, firsts, views, strict=True):
            new = run.positions
            queries, keys = np.array(new)[:, None], np.array((*self._positions[run.seqs[0]][first:], *new))
            horizons = np.array([self._horizon(position) for position in new])[:, None]
            block = slice(row, row + len(new)), np.searchsorted(seen, view)
            mask[block] = np.where((keys <= queries) & (keys >= horizons), 0, -np.inf)
            if run.places:  # patches have one position, and each sees those before it
                mask[block] += np.triu(np.full((len(new), len(keys)), -np.inf), len(keys) - len(new) + 1)
            if self._cache.slopes:
                distances[block] = queries - keys
            row += len(new)
        return {f"{name}.seen": seen, f"{name}.mask": mask, f"{name}.distances": distances}

    def _horizon(self, position: int) -> int:
        """The lowest position that a token at `position` sees."""
        window = self._cache.window
        if window is None:
            return 0
        return position - position % window.size if window.chunked else position - window.size + 1

    def _first_in_view(self, seq: int) -> int:
        """The index of the oldest token that the sequence's next token will see."""
        positions = self._positions[seq]
        return bisect_left(positions, self._horizon(positions[-1] + 1)) if positions else 0

    def _n_expired(self, seq: int) -> int:
        """How many tokens can go: not those in view, nor those that the promised rewinds bring back."""
        positions, window, n_rollback = self._positions[seq], self._cache.window, self._cache.n_rollback
        if window is None or len(positions) <= n_rollback:
            return 0
        needed = bisect_left(positions, self._horizon(positions[-1 - n_rollback] + 1))
        # Where tokens share positions, a rewind could need more of them than the cache is sized for.
        surplus = len(positions) - window.size - n_rollback
        return max(needed, min(surplus, self._first_in_view(seq)))

    def _require_view(self, seq: int) -> None:
        if self._cache.window and (self._cells.of[seq][self._first_in_view(seq) :] == GONE).any():
            raise HistoryLost(
                f"sequence {seq} would see tokens that left its window of {self._cache.window.size} and were "
                "evicted; use swa_full=True or a larger n_rollback, or decode them again"
            )

    def _evict(self, stream: int) -> None:
        for seq in self._cells.members(stream):
            self._cells.forget(seq, self._n_expired(seq))

    def _find_room(self, seq: int, n: int) -> HostArray:
        stream = self._cells.stream(seq)
        free = self._cells.free(stream)
        if len(free) < n and self._cache.window:
            self._evict(stream)
            free = self._cells.free(stream)
        if len(free) < n:
            raise MemoryFull(
                f"the {self._cache.name} cache is full: sequence {seq} needs {n} more of its "
                f"{self._cells.stream_size} cells, and {len(free)} are free"
            )
        return free[:n]

    def _shared(self, seq: int, deltas: HostArray) -> HostArray:
        """Which of the moved tokens are in cells that another sequence uses too."""
        cells = self._cells.of[seq]
        shared: HostArray = (deltas != 0) & (cells != GONE) & (self._cells.n_users[cells] > 1)
        return shared

    def _duplicate(self, seq: int, cells: HostArray) -> HostArray:
        copies = self._find_room(seq, len(cells))
        self._pending[copies] = self._pending[cells]
        self._jobs.append(partial(_copy_rows, self._cache.tensors(), cells, copies))
        return copies


def _copy_rows(tensors: Sequence[Storage], sources: HostArray, targets: HostArray) -> None:
    pairs = {backend: to_backend(backend, np.stack((sources, targets))) for backend in {t.backend for t in tensors}}
    for tensor in tensors:
        tensor.array[pairs[tensor.backend][1]] = tensor.array[pairs[tensor.backend][0]]
