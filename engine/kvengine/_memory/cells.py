"""Which cell each token occupies. A cell is a row of a KV cache, or a slot of recurrent state."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kvengine._backends.base import POISON, HostArray, to_backend
from kvengine._errors import BadState
from kvengine._graph.storage import Storage

GONE = -1
"""In place of a cell: the token is still part of its sequence, but its data is no longer held."""

NO_CELLS: HostArray = np.empty(0, np.int64)


class Cells:
    """Cells come in streams of equal size: one that all sequences share, or one for each sequence."""

    def __init__(self, n_seq: int, n_streams: int, stream_size: int) -> None:
        self.n_streams = n_streams
        self.stream_size = stream_size
        self.size = n_streams * stream_size
        self.of: list[HostArray] = [NO_CELLS] * n_seq
        """By sequence, one cell for each token. The arrays are replaced, never changed."""
        self.n_users = np.zeros(self.size + 1, np.int16)  # the extra entry absorbs what GONE indexes

    def draft(self) -> "Cells":
        draft = Cells.__new__(Cells)
        vars(draft).update(vars(self))
        draft.of = self.of.copy()
        draft.n_users = self.n_users.copy()
        return draft

    def stream(self, seq: int) -> int:
        return seq if self.n_streams > 1 else 0

    def members(self, stream: int) -> Sequence[int]:
        return (stream,) if self.n_streams > 1 else range(len(self.of))

    def free(self, stream: int) -> HostArray:
        start = stream * self.stream_size
        found: HostArray = np.logical_not(self.n_users[start : start + self.stream_size]).nonzero()[0]
        return found + start if start else found

    def assign(self, seq: int, cells: HostArray) -> None:
        self.n_users[self.of[seq]] -= 1
        self.n_users[cells] += 1
        self.of[seq] = cells

    def extend(self, seq: int, cells: HostArray) -> None:
        self.n_users[cells] += 1
        self.of[seq] = np.concatenate((self.of[seq], cells))

    def remove(self, seq: int, span: slice) -> None:
        self.assign(seq, np.concatenate((self.of[seq][: span.start], self.of[seq][span.stop :])))

    def forget(self, seq: int, n: int) -> None:
        """Let go of the cells of the sequence's first `n` tokens."""
        if n > 0:
            self.assign(seq, without_first(self.of[seq], n))

    def first_held(self, seq: int) -> int:
        return int(np.count_nonzero(self.of[seq] == GONE))

    def save(
        self, seqs: Sequence[int], tensors: Iterable[Storage], *, on_device: bool = False
    ) -> tuple[HostArray, dict[str, HostArray]]:
        """The cells that the sequences hold, each once; and their contents, with each sequence's `rows` in them."""
        held = distinct(self.of[seq] for seq in seqs)
        copies = [(t, t.array[to_backend(t.backend, held)]) for t in tensors]
        saved = {t.name: rows if on_device else t.backend.download(rows) for t, rows in copies}
        for i, seq in enumerate(seqs):
            saved[f"rows.{i}"] = np.where(self.of[seq] == GONE, GONE, np.searchsorted(held, self.of[seq]))
        return held, saved

    def place(self, seqs: Sequence[int], rows: Sequence[HostArray], free: HostArray) -> tuple[HostArray, HostArray]:
        """Give the sequences free cells for these saved rows, shared as they were. Returns the rows and the cells."""
        used = distinct(rows)
        cells = np.append(free[: len(used)], GONE)
        for seq, own in zip(seqs, rows, strict=True):
            self.assign(seq, cells[np.where(own == GONE, GONE, np.searchsorted(used, own))])
        return used, cells[:-1]

    def poison(self, tensors: Iterable[Storage]) -> None:
        unused = (self.n_users[:-1] == 0).nonzero()[0]
        for tensor in tensors:
            tensor.array.view(np.uint8)[to_backend(tensor.backend, unused)] = POISON


def distinct(arrays: Iterable[HostArray]) -> HostArray:
    cells = np.unique(np.concatenate((NO_CELLS, *arrays)))
    held: HostArray = cells[cells != GONE]
    return held


def without_first(cells: HostArray, n: int) -> HostArray:
    kept = cells.copy()
    kept[: max(n, 0)] = GONE
    return kept


def saved_rows(saved: Mapping[str, HostArray], lengths: Sequence[int], tensors: Sequence[Storage]) -> list[HostArray]:
    """Each sequence's rows from `Cells.save`, once they and the contents are known to fit `tensors`."""
    for tensor in tensors:
        found = saved.get(tensor.name)
        if found is None or found.dtype != tensor.dtype or found.shape[1:] != tensor.shape[1:]:
            raise BadState(f"the saved state has no fitting data for {tensor.name}")
    n_rows = min(len(saved[tensor.name]) for tensor in tensors)
    rows = [saved.get(f"rows.{i}", NO_CELLS) for i in range(len(lengths))]
    for own, length in zip(rows, lengths, strict=True):
        if own.dtype != np.int64 or own.shape != (length,) or ((own < GONE) | (own >= n_rows)).any():
            raise BadState("the saved state's cells do not match its positions")
    return rows


def write_rows(tensors: Iterable[Storage], saved: Mapping[str, HostArray], rows: HostArray, cells: HostArray) -> None:
    for tensor in tensors:
        if isinstance(saved[tensor.name], np.ndarray):
            values = to_backend(tensor.backend, saved[tensor.name][rows])
        else:  # it has stayed on the device
            values = saved[tensor.name][to_backend(tensor.backend, rows)]
        tensor.array[to_backend(tensor.backend, cells)] = values
