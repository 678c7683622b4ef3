"""Recurrent state. A sequence holds a slot for its last token, and for the `n_rollback` before it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvengine._backends.base import Array, HostArray
from kvengine._errors import HistoryLost, ModelError
from kvengine._graph.builder import Tensor
from kvengine._graph.ops import Op, Recurrence
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage
from kvengine._memory.cells import GONE, NO_CELLS, Cells, saved_rows, without_first, write_rows
from kvengine._memory.part import MemorySetup, Run


class RecurrentState:
    name = "state"

    def __init__(self, setup: MemorySetup) -> None:
        self.state_layers: Sequence[int] = [spec.layer for spec in setup.spec.states]
        self.depth = setup.options.n_rollback + 1
        self.cells = Cells(setup.options.n_seq_max, 1, setup.options.n_seq_max * self.depth)
        self.zero_slot = self.cells.size
        """An extra slot, from which empty sequences start."""
        self.zeroed = False
        self._states = {}
        for spec in setup.spec.states:
            name = f"blk.{spec.layer}.state_{spec.name}"
            shape = (self.cells.size + 1, *spec.shape)
            self._states[spec.layer, spec.name] = Storage(name, shape, "f4", setup.place(name, spec.layer), "state")

    def tensors(self) -> Sequence[Storage]:
        return list(self._states.values())

    def recur(
        self,
        g: Recorder,
        layer: int,
        state: str,
        recurrence: Recurrence,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> Tensor:
        if (layer, state) not in self._states:
            raise ModelError(f"layer {layer} uses the state {state!r}, which create_memory did not declare")
        shape = recurrence.shape(*(x.shape for x in inputs))
        return g.apply(
            Op(recurrence.name, _scan, lambda *shapes: shape, writes=True),
            g.stored(self._states[layer, state]),
            g.input("state.read", (len(self.cells.of),), np.int64),
            g.input("state.write", (self.depth, len(self.cells.of)), np.int64),
            *inputs,
            *weights,
            step=recurrence.step,
            n_inputs=len(inputs),
        )

    def draft(self, positions: Sequence[tuple[int, ...]]) -> "_Draft":
        return _Draft(self, positions)

    def first_held(self, seq: int) -> int:
        return 0  # the last state holds every token

    def save(self, seqs: Sequence[int]) -> Mapping[str, HostArray]:
        return self.cells.save(seqs, self.tensors())[1]

    def save_on_device(self, seqs: Sequence[int]) -> Mapping[str, HostArray]:
        return self.cells.save(seqs, self.tensors(), on_device=True)[1]

    def poison(self) -> None:
        self.cells.poison(self.tensors())


def _scan(
    xp: Any,
    out: Array,
    slots: Array,
    read: Array,  # (runs,)
    write: Array,  # (kept, runs): the slots for the states after the runs' last tokens
    *operands: Array,
    step: Callable[..., tuple[Array, Array]],
    n_inputs: int,
) -> None:
    n_runs = len(read)
    length = len(out) // n_runs
    inputs = [x.reshape(n_runs, length, *x.shape[1:]) for x in operands[:n_inputs]]
    outputs = out.reshape(n_runs, length, *out.shape[1:])
    state = slots.take(read, axis=0)  # a copy, so a slot that was read may be written
    first_kept = length - len(write)
    for t in range(length):
        state, outputs[:, t] = step(xp, state, *(x[:, t] for x in inputs), *operands[n_inputs:])
        if t >= first_kept:
            slots[write[t - first_kept]] = state


class _Draft:
    def __init__(self, part: RecurrentState, positions: Sequence[tuple[int, ...]]) -> None:
        self._part = part
        self._positions = positions
        self._cells = part.cells.draft()
        self._jobs: list[Callable[[], None]] = []

    def apply(self) -> None:
        self._part.cells = self._cells
        if not self._part.zeroed:
            for tensor in self._part.tensors():
                tensor.array[self._part.zero_slot].fill(0)
            self._part.zeroed = True
        for job in self._jobs:
            job()

    def append(self, runs: Sequence[Run]) -> Mapping[str, HostArray]:
        cells, depth = self._cells, self._part.depth
        length = len(runs[0].rows)
        n_kept = min(length, depth)
        read = [held[-1] if len(held := cells.of[run.seqs[0]]) else self._part.zero_slot for run in runs]
        for run in runs:
            for seq in run.seqs:
                cells.forget(seq, len(cells.of[seq]) + n_kept - depth)
        write = cells.free(0)[: n_kept * len(runs)].reshape(n_kept, len(runs))
        for i, run in enumerate(runs):
            for seq in run.seqs:
                cells.extend(seq, np.concatenate((np.full(length - n_kept, GONE), write[:, i])))
        return {"state.read": np.array(read, np.int64), "state.write": write}

    def remove(self, seq: int, span: slice) -> None:
        self._cells.remove(seq, span)
        self._require_last(seq)

    def copy(self, src: int, dst: int, span: slice) -> None:
        self._cells.assign(dst, self._cells.of[src][span])
        self._require_last(dst)

    def move(self, seq: int, deltas: HostArray) -> None:
        """A state does not depend on positions."""

    def load(self, seqs: Sequence[int], saved: Mapping[str, HostArray]) -> None:
        tensors = self._part.tensors()
        rows = saved_rows(saved, [len(self._positions[seq]) for seq in seqs], tensors)
        for seq in seqs:
            self._cells.assign(seq, NO_CELLS)
        newest = [without_first(own, len(own) - self._part.depth) for own in rows]
        self._jobs.append(partial(write_rows, tensors, saved, *self._cells.place(seqs, newest, self._cells.free(0))))
        for seq in seqs:
            self._require_last(seq)

    def _require_last(self, seq: int) -> None:
        if len(self._cells.of[seq]) and self._cells.of[seq][-1] == GONE:
            raise HistoryLost(
                f"the recurrent state of sequence {seq} at position {self._positions[seq][-1]} is no longer kept: "
                f"n_rollback allows a rewind of {self._part.depth - 1} decoded tokens"
            )
