"""One llama.cpp context."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcheck.errors import Unsupported
from kvcheck.native.binding import Library
from kvcheck.targets.protocol import CannotShift
from kvengine import Batch, Refused
from kvengine.ext import HostArray


class LlamaCppSession:
    def __init__(self, lib: Library, model: Any, n_vocab: int, fields: Mapping[str, int]) -> None:
        """`fields` are those of `llama_context_params` to set."""
        self._lib, self._ffi, self._n_vocab = lib, lib.ffi, n_vocab
        params = lib.llama_context_default_params()
        for name, value in fields.items():
            setattr(params, name, value)
        lib.errors.clear()
        self._context = lib.llama_init_from_model(model, params)
        if not self._context:
            raise Unsupported(f"llama.cpp makes no context with these options: {lib.first_error}")
        self._memory = lib.llama_get_memory(self._context)

    def decode(self, batch: Batch) -> HostArray:
        new, wanted = self._ffi.new, list(batch.logits or ())
        seqs = [new("int32_t[]", members) for members in batch.seqs]
        columns = {
            "token": new("int32_t[]", batch.tokens),
            "pos": new("int32_t[]", batch.positions),
            "n_seq_id": new("int32_t[]", [len(members) for members in seqs]),
            "seq_id": new("int32_t *[]", seqs),
            "logits": new("int8_t[]", wanted),
        }
        self._lib.errors.clear()
        status = self._lib.llama_decode(self._context, new("llama_batch *", {"n_tokens": len(wanted), **columns})[0])
        if status:
            error = Refused if status in (1, -1) else RuntimeError
            raise error(f"llama_decode returned {status}. {self._lib.first_error}".strip())
        rows = [self._lib.llama_get_logits_ith(self._context, i) for i, want in enumerate(wanted) if want]
        if not all(rows):
            raise RuntimeError("llama_get_logits_ith returned NULL")
        data = b"".join(self._ffi.buffer(row, 4 * self._n_vocab)[:] for row in rows)
        return np.frombuffer(data, np.float32).reshape(-1, self._n_vocab)

    def seq_rm(self, seq: int | None, p0: int | None, p1: int | None) -> None:
        if not self._lib.llama_memory_seq_rm(self._memory, *c_range(seq, p0, p1)):
            raise Refused("llama_memory_seq_rm returned false")

    def seq_cp(self, src: int, dst: int, p0: int | None, p1: int | None) -> None:
        if src != dst:
            self.seq_rm(dst, None, None)  # llama.cpp's copy adds to the destination; its callers empty that first
        self._lib.llama_memory_seq_cp(self._memory, src, dst, *c_range(p0, p1))

    def seq_keep(self, seq: int) -> None:
        self._lib.llama_memory_seq_keep(self._memory, seq)

    def seq_add(self, seq: int, p0: int | None, p1: int | None, delta: int) -> None:
        self._require_shift()
        self._lib.llama_memory_seq_add(self._memory, seq, *c_range(p0, p1), delta)

    def seq_div(self, seq: int, p0: int | None, p1: int | None, d: int) -> None:
        self._require_shift()
        self._lib.llama_memory_seq_div(self._memory, seq, *c_range(p0, p1), d)

    def clear(self) -> None:
        self._lib.llama_memory_clear(self._memory, False)

    def save(self, seq: int | None) -> bytes:
        prefix, which = ("llama_state", ()) if seq is None else ("llama_state_seq", (seq,))
        size = getattr(self._lib, f"{prefix}_get_size")(self._context, *which)
        buffer = self._ffi.new("uint8_t[]", size)
        written = getattr(self._lib, f"{prefix}_get_data")(self._context, buffer, size, *which)
        if not written:
            raise Refused(f"{prefix}_get_data returned 0")
        return bytes(self._ffi.buffer(buffer, written))

    def load(self, seq: int | None, snapshot: bytes) -> None:
        name, which = ("llama_state_set_data", ()) if seq is None else ("llama_state_seq_set_data", (seq,))
        self._lib.errors.clear()
        if not getattr(self._lib, name)(self._context, snapshot, len(snapshot), *which):
            raise Refused(f"{name} returned 0. {self._lib.first_error}".strip())

    def bounds(self, seq: int) -> tuple[int, int]:
        lib = self._lib
        return lib.llama_memory_seq_pos_min(self._memory, seq), lib.llama_memory_seq_pos_max(self._memory, seq)

    def close(self) -> None:
        self._lib.llama_free(self._context)

    def _require_shift(self) -> None:
        if not self._lib.llama_memory_can_shift(self._memory):
            raise CannotShift("llama_memory_can_shift returned false")


def c_range(*values: int | None) -> list[int]:
    """llama.cpp writes an open end, and every sequence, as -1."""
    return [-1 if value is None else value for value in values]
