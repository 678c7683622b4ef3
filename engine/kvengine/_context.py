"""A context: a model, its memory, and the plan that decodes with them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvengine._backends.base import Backend, HostArray, Traffic
from kvengine._batch import Batch
from kvengine._errors import Aborted, BadState, InvalidArgument, ModelError, OptionError, Refused, unknown
from kvengine._formats.atomic import staged
from kvengine._graph.allocator import Layout
from kvengine._graph.executor import Executor
from kvengine._graph.node import OUTPUTS, TOKENS, Node
from kvengine._graph.plan import Plan, describe
from kvengine._graph.program import Program
from kvengine._graph.recorder import Recorder, node_of
from kvengine._graph.scheduler import Schedule
from kvengine._graph.storage import Storage, allocate, bytes_needed, overlay
from kvengine._memory import blob
from kvengine._memory.compose import Composition
from kvengine._memory.ledger import Ledger, MicroBatch
from kvengine._memory.memory import Memory
from kvengine._memory.part import MemorySetup
from kvengine._model import Model
from kvengine._options import MemoryOptions
from kvengine._placement import Placement


class Blueprint:
    """All that is decided about a context before any memory is allocated. It takes the arguments of `Context`."""

    def __init__(
        self,
        model: Model,
        *,
        backend: str | Backend = "cpu",
        n_gpu_layers: int | None = None,
        pin: Mapping[str, str | Backend] | None = None,
        keep_all: bool = False,
        poison: bool = False,
        **options: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(MemoryOptions)]
        for name in options.keys() - known:
            raise OptionError(unknown("option", name, [*known, "backend", "n_gpu_layers", "pin", "keep_all", "poison"]))
        self._placement = Placement(model, backend, n_gpu_layers, pin or {})
        self._setup = MemorySetup(model.memory_spec, MemoryOptions(**options), self._placement.place)
        self._keep_all = keep_all
        self._poison = poison
        placed = self._placement.weights()
        self._weights = {name: placed[name] for name in model._storage}  # in the model's order on every backend
        self._composition = Composition(self._setup)
        self._memory = [tensor for part in self._composition.parts for tensor in part.tensors()]

        g = Recorder(self._weights, model.layers, self._composition)
        self._logits = node_of(model.architecture.build_graph(g, model.hparams))
        if self._logits.shape != (OUTPUTS, model.hparams.n_vocab):
            raise ModelError(f"{model.arch}'s build_graph must return n_vocab logits for the rows of g.outputs(x)")
        movable = [node.name for node in g.nodes if node.kind == "op" and node.op and not node.op.writes]
        self._placement.check_pins([*self._weights, *(tensor.name for tensor in self._memory), *movable])
        self._schedule = Schedule(g.nodes, self._placement.pinned)
        self._program = Program(self._schedule, self._logits, list(self._weights.values()), keep_all=keep_all)
        self._layout = Layout(self._program, self._setup.options.n_ubatch, keep_all=keep_all)

    @functools.cached_property
    def plan(self) -> Plan:
        """The graph as it executes."""
        return describe(self._schedule, self._program, self._layout)

    def memory_needed(self) -> dict[str, dict[str, int]]:
        """Bytes by part (weights, kv, swa, state, compute) and backend. The CPU's weights are the model's own."""
        parts: dict[str, list[Storage]] = {}
        for tensor in (*self._weights.values(), *self._memory, *self._layout.tensors()):
            parts.setdefault(tensor.part, []).append(tensor)
        return {part: bytes_needed(tensors) for part, tensors in parts.items()}


class Context(Blueprint):
    """Decodes batches, and remembers them.

    The memory options are those of `MemoryOptions`: `n_ctx`, `n_seq_max`, `n_ubatch`, `kv_unified`, `swa_full`,
    `cache_type` and `n_rollback`. `backend` runs the last `n_gpu_layers` layers, or all. `pin` maps patterns of
    tensor and node names to backends. `keep_all` makes every node readable through `tensor`. `poison` fills fresh and
    freed memory with NaN, which must change no result.
    """

    def __init__(
        self,
        model: Model,
        *,
        backend: str | Backend = "cpu",
        n_gpu_layers: int | None = None,
        pin: Mapping[str, str | Backend] | None = None,
        keep_all: bool = False,
        poison: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            model, backend=backend, n_gpu_layers=n_gpu_layers, pin=pin, keep_all=keep_all, poison=poison, **options
        )
        self.model = model
        self.options = self._setup.options
        offloaded = [tensor for tensor in self._weights.values() if not tensor.backend.on_host]
        allocate([*offloaded, *self._memory, *self._layout.tensors()], fill=np.nan if poison else None)
        for name, tensor in self._weights.items():
            if tensor.backend.on_host:
                tensor.array = model.weights[name]
            else:
                tensor.backend.upload(tensor.array, model.weights[name])
        for stack in self._program.stacks:
            overlay(stack, (model._storage if stack.backend.on_host else self._weights)[stack.name])
        self._executor = Executor(self._program, self._layout, self.options.n_ubatch, poison=poison)
        self._ledger = Ledger(self._composition.parts, self._setup, poison=poison)
        self._kept: dict[str, HostArray] = {}
        self.memory = Memory(self._ledger)

    def decode(self, batch: Batch, *, abort: Callable[[], bool] | None = None) -> NDArray[np.float32]:
        """One row of logits for each token that asks for one, in the batch's order.

        `abort` is asked before each `n_ubatch` tokens. If it says true, `Aborted` is raised, and the earlier ones stay.
        """
        if not isinstance(batch, Batch):
            raise InvalidArgument(f"decode takes a Batch, such as Batch.of({{0: [5, 6]}}), not {type(batch).__name__}")
        change, micro_batches = self._ledger.prepare(batch, self.model.hparams.n_vocab)
        if abort is not None and micro_batches:
            return self._decode_in_pieces(batch, abort)
        touched = [seq for seq, old in enumerate(self._ledger.timelines) if change.timelines[seq] is not old]
        nodes = self._schedule.order() if self._keep_all else [self._logits]
        pieces: dict[Node, list[HostArray]] = {node: [] for node in nodes}
        try:
            change.apply()
            for micro in micro_batches:
                self._executor.run(micro.inputs)
                for node in nodes:
                    if node.shape[0] != OUTPUTS or micro.output_rows:
                        pieces[node].append(self._executor.read(node))
        except BaseException:
            self._ledger.remove(touched)  # interrupted: their cells are half written, and must not be read
            raise
        self._ledger.poison()
        self._kept = {node.name: _in_batch_order(node, arrays, micro_batches) for node, arrays in pieces.items()}
        return self._kept[self._logits.name]

    def _decode_in_pieces(self, batch: Batch, abort: Callable[[], bool]) -> NDArray[np.float32]:
        n_tokens, step, logits = len(batch.tokens), self.options.n_ubatch, []
        for start in range(0, n_tokens, step):
            stopped = f"the decode was stopped after {start} of its {n_tokens} tokens"
            if abort():
                raise Aborted(stopped)
            try:
                logits.append(self.decode(batch.only(range(start, min(start + step, n_tokens)))))
            except Refused as refusal:  # in other pieces, a batch can need more room; and a refusal changes nothing
                raise Aborted(f"{stopped}: {refusal}") from None
        return np.concatenate(logits)

    def tensor(self, name: str) -> HostArray:
        """The result of the node of this name in the last decode, a row for each token of the batch."""
        if not self._keep_all:
            raise OptionError("only a context made with keep_all=True keeps its nodes' results")
        if not self._kept:
            raise OptionError("there has been no decode yet")
        if name not in self._kept:
            raise OptionError(unknown("node", name, self._kept))
        return self._kept[name]

    def save_state(self, seq: int | None = None, *, partial: bool = False) -> bytes:
        """A snapshot of one sequence, or of all.

        A `partial` one has only a sequence's windows and recurrent state. Loading it takes a sequence that has grown
        since back to this point.
        """
        return blob.pack(self._saved(seq, partial=partial, on_device=False), *self._origin())

    def save_state_on_device(self, seq: int | None = None, *, partial: bool = False) -> blob.DeviceState:
        return blob.DeviceState(self._saved(seq, partial=partial, on_device=True), self._ledger)

    def save_state_file(self, path: str | os.PathLike[str], seq: int | None = None) -> None:
        """The file is written whole, or not at all."""
        with staged(Path(path)) as draft:
            draft.write_bytes(self.save_state(seq))

    def load_state(self, state: bytes | blob.DeviceState, seq: int | None = None) -> None:
        """Replace one sequence, or all, with a snapshot from any context of the same model and cache type."""
        seq = None if seq is None else self._ledger.seq(seq)
        if not isinstance(state, blob.DeviceState):
            self._ledger.load(blob.unpack(state, *self._origin()), seq)
        elif state._owner is self._ledger:
            self._ledger.load(state._arrays, seq)
        else:
            raise BadState("the state is on the device of another context, which alone can load it")

    def load_state_file(self, path: str | os.PathLike[str], seq: int | None = None) -> None:
        self.load_state(Path(path).read_bytes(), seq)

    def traffic(self) -> Traffic:
        """The work that this context's devices have been given so far. Subtract two readings."""
        return sum((backend.traffic() for backend in self._placement.backends.values()), Traffic())

    def _saved(self, seq: int | None, *, partial: bool, on_device: bool) -> dict[str, HostArray]:
        if partial and seq is None:
            raise InvalidArgument("a partial snapshot is of one sequence: say which, with seq=")
        return self._ledger.save(None if seq is None else self._ledger.seq(seq), partial=partial, on_device=on_device)

    def _origin(self) -> tuple[Model, str]:
        return self.model, self.options.cache_type if self.model.memory_spec.attention else "f32"


def _in_batch_order(node: Node, pieces: list[HostArray], micro_batches: list[MicroBatch]) -> HostArray:
    if node.shape[0] >= 0:
        return pieces[-1]
    if not pieces:
        return np.empty((0, *node.shape[1:]), node.dtype)
    rows = [row for micro in micro_batches for row in (micro.rows if node.shape[0] == TOKENS else micro.output_rows)]
    if len(rows) == 1:
        return pieces[0]
    return np.concatenate(pieces)[np.unique(rows, return_index=True)[1]]
