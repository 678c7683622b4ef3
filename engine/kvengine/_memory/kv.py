"""A cache of rotated keys and values, for the layers that share one window or have none: its tensors and nodes."""

from collections.abc import Mapping, Sequence

import numpy as np

from kvengine._backends.base import Backend, HostArray, to_backend
from kvengine._errors import ModelError
from kvengine._graph.builder import Tensor
from kvengine._graph.node import TOKENS
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage
from kvengine._memory.attention import STORE, attention_op
from kvengine._memory.cells import Cells
from kvengine._memory.formats import FORMATS
from kvengine._memory.kv_draft import KVDraft
from kvengine._memory.part import MemorySetup
from kvengine._memory.rotation import ROPE, Rotation, rotate, rotation_for
from kvengine._spec.memory import AttentionSpec, Rope


class KVCache:
    def __init__(self, name: str, layers: Sequence[AttentionSpec], setup: MemorySetup) -> None:
        options = setup.options
        self.name = name
        self.attention_layers: Sequence[int] = [spec.layer for spec in layers]
        self.window = layers[0].window
        self.n_rollback = options.n_rollback
        n_streams = 1 if options.kv_unified else options.n_seq_max
        size = options.n_ctx // n_streams
        if self.window and not options.swa_full:
            n_sharers = options.n_seq_max // n_streams
            size = min(size, (self.window.size + options.n_rollback) * n_sharers + options.n_ubatch)
        self.cells = Cells(options.n_seq_max, n_streams, size)
        self.pending = np.zeros(self.cells.size, np.int64)
        """How far each cell has moved since its keys were last rotated. The next decode catches up."""

        self._specs = {spec.layer: spec for spec in layers}
        self._format = FORMATS[options.cache_type]
        self._rotations: dict[Storage, Rotation] = {}
        self.tables: dict[Rotation, str] = {}
        self.slopes = {f"{name}.slopes{s.layer}": np.array(s.slopes, np.float32) for s in layers if s.slopes}
        owners = [spec for spec in layers if spec.source is None]
        self._keys = {s.layer: self._declare(setup, s.layer, "k", s.n_head_kv, s.key_width) for s in owners}
        self._values = {s.layer: self._declare(setup, s.layer, "v", s.n_head_kv, s.value_width) for s in owners}
        for spec in owners:
            self._turn_with_moves(self._keys[spec.layer], spec.rope, spec.key_width)
        self._written: dict[int, tuple[Tensor, Tensor]] = {}

    def _declare(self, setup: MemorySetup, layer: int, what: str, n_head: int, width: int) -> Storage:
        name = f"blk.{layer}.cache_{what}"
        shape = (self.cells.size, *self._format.row_shape(n_head, width))
        return Storage(name, shape, self._format.dtype, setup.place(name, layer), "swa" if self.window else "kv")

    def _turn_with_moves(self, keys: Storage, rope: Rope | None, width: int) -> None:
        if rope:
            self._rotations[keys] = rotation_for(rope, width)

    def tensors(self) -> Sequence[Storage]:
        return [*self._keys.values(), *self._values.values()]

    def attend(
        self, g: Recorder, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        spec = self._specs[layer]
        _check_shapes(spec, q, k, v)
        if k is not None and v is not None:
            self._written[layer] = (
                self._store(g, self._keys[layer], self._rotated(g, spec.rope, k)),
                self._store(g, self._values[layer], v),
            )
        extras = []
        if spec.slopes:
            extras.append(g.input(f"{self.name}.slopes{layer}", (len(spec.slopes),), np.float32))
            extras.append(g.input(f"{self.name}.distances", (TOKENS, self.cells.size), np.float32))
        return g.apply(
            attention_op(spec),
            self._rotated(g, spec.rope, q),
            *self._written[layer if spec.source is None else spec.source],
            self._seen(g),
            self._mask(g, spec),
            *extras,
            *(() if sinks is None else (sinks,)),
            spec=spec,
            format=self._format,
            has_sinks=sinks is not None,
        )

    def _store(self, g: Recorder, tensor: Storage, x: Tensor) -> Tensor:
        new = g.input(f"{self.name}.new", (TOKENS,), np.int64)
        return g.write(STORE, g.stored(tensor), x, new, format=self._format)

    def _seen(self, g: Recorder) -> Tensor:
        return g.input(f"{self.name}.seen", (self.cells.size,), np.int64)

    def _mask(self, g: Recorder, spec: AttentionSpec) -> Tensor:
        return g.input(f"{self.name}.mask", (TOKENS, self.cells.size), np.float32)

    def _rotated(self, g: Recorder, rope: Rope | None, x: Tensor) -> Tensor:
        if rope is None:
            return x
        width = x.shape[-1]
        name = self.tables.setdefault(rotation_for(rope, width), f"{self.name}.rope{len(self.tables)}")
        table = g.input(name, (2, TOKENS, 1, width), np.float32)
        return g.apply(ROPE, x, table, g.input(f"{name}.partner", (width,), np.int64))

    def rotate_keys(self, cells: HostArray, deltas: HostArray) -> None:
        """Turn the stored keys by their moves, each layer at its own rates."""
        uploaded: dict[tuple[Rotation, Backend], list[object]] = {}
        for keys, rotation in self._rotations.items():
            if (rotation, keys.backend) not in uploaded:
                arrays = (cells, rotation.table(deltas), rotation.partner)
                uploaded[rotation, keys.backend] = [to_backend(keys.backend, array) for array in arrays]
            where, table, partner = uploaded[rotation, keys.backend]
            xp = keys.backend.xp
            moved = self._format.decode(xp, keys.array[where])
            rotate(xp, moved, moved, table, partner)
            keys.array[where] = self._format.encode(xp, moved)

    def draft(self, positions: Sequence[tuple[int, ...]]) -> KVDraft:
        return KVDraft(self, positions)

    def first_held(self, seq: int) -> int:
        return self.cells.first_held(seq)

    def save(self, seqs: Sequence[int], *, on_device: bool = False) -> Mapping[str, HostArray]:
        held, saved = self.cells.save(seqs, self.tensors(), on_device=on_device)
        return {**saved, "pending": self.pending[held]}

    def save_on_device(self, seqs: Sequence[int]) -> Mapping[str, HostArray]:
        return self.save(seqs, on_device=True)

    @property
    def keeps_all(self) -> bool:
        return self.window is None

    def poison(self) -> None:
        self.cells.poison(self.tensors())


def _check_shapes(spec: AttentionSpec, q: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    wanted = [(spec.n_head_kv, spec.key_width), (spec.n_head_kv, spec.value_width)] if spec.source is None else []
    given = [x.shape[1:] for x in (k, v) if x is not None]
    if given != wanted or q.shape[2:] != (spec.key_width,) or q.shape[1] % spec.n_head_kv:
        raise ModelError(
            f"layer {spec.layer} attends with queries {q.shape[1:]} and keys and values {given}, "
            f"but declared keys and values {wanted} in create_memory"
        )
