"""One llama.cpp context."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvcheck import CannotShift, Unsupported
from kvcheck.ext.llama_cpp import Library
from kvcheck.targets.llama_cpp.patches import axes_of, input_of
from kvengine import Aborted, Batch, Patch, Refused
from kvengine.ext import HostArray

_FLAGS = {"partial": 1, "on_device": 2}
PROMPT = (1, 2, 3)
"""A state file holds tokens too, for its caller's use."""


class LlamaCppSession:
    def __init__(self, lib: Library, model: Any, n_vocab: int, fields: Mapping[str, int], has_process: bool) -> None:
        """`fields` are those of `llama_context_params` to set."""
        self._lib, self._ffi, self._n_vocab = lib, lib.ffi, n_vocab
        self._model, self._has_process = model, has_process
        params = lib.llama_context_default_params()
        for name, value in fields.items():
            setattr(params, name, value)
        lib.errors.clear()
        self._context = lib.llama_init_from_model(model, params)
        if not self._context:
            raise Unsupported(f"llama.cpp makes no context with these options: {lib.first_error}")
        self._memory = lib.llama_get_memory(self._context)

    def decode(self, batch: Batch, *, abort: Callable[[], bool] | None = None, placed: bool = True) -> HostArray:
        lib, ffi, wanted = self._lib, self._ffi, batch.logits or ()
        # Only the older call fills in positions.
        name = "llama_process" if self._has_process and placed else "llama_decode"
        lib.errors.clear()
        if abort:
            callback = ffi.callback("bool(void *)", lambda _: abort())
            lib.llama_set_abort_callback(self._context, ffi.cast("void *", callback), ffi.NULL)
        try:
            status = self._process(batch) if name == "llama_process" else self._decode(batch, placed)
        finally:
            if abort:
                lib.llama_set_abort_callback(self._context, ffi.NULL, ffi.NULL)
        if status:
            error = Refused if status in (1, -1) else Aborted if abort and status == 2 else RuntimeError
            raise error(f"{name} returned {status}. {lib.first_error}".strip())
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

    def clear(self, *, data: bool = False) -> None:
        self._lib.llama_memory_clear(self._memory, data)

    def save(self, seq: int | None, **form: bool) -> bytes:
        size = self._call_for_state("get_size", seq, form)
        buffer = self._ffi.new("uint8_t[]", size)
        return bytes(self._ffi.buffer(buffer, self._call_for_state("get_data", seq, form, buffer, size)))

    def load(self, seq: int | None, snapshot: bytes, **form: bool) -> None:
        self._call_for_state("set_data", seq, form, snapshot, len(snapshot))

    def save_file(self, seq: int | None, path: Path) -> None:
        name, which = state_call("save_file", seq)
        self._call(name, bytes(path), *which, PROMPT, len(PROMPT))

    def load_file(self, seq: int | None, path: Path) -> None:
        name, which = state_call("load_file", seq)
        tokens, n_tokens = self._ffi.new("int32_t[]", len(PROMPT)), self._ffi.new("size_t *")
        self._call(name, bytes(path), *which, tokens, len(PROMPT), n_tokens)

    def bounds(self, seq: int) -> tuple[int, int]:
        lib = self._lib
        return lib.llama_memory_seq_pos_min(self._memory, seq), lib.llama_memory_seq_pos_max(self._memory, seq)

    def close(self) -> None:
        self._lib.llama_free(self._context)

    def _decode(self, batch: Any, placed: bool) -> int:
        new = self._ffi.new
        seqs = [new("int32_t[]", members) for members in batch.seqs]
        columns = {
            "token": new("int32_t[]", batch.tokens),
            "pos": new("int32_t[]", batch.positions) if placed else self._ffi.NULL,
            "n_seq_id": new("int32_t[]", [len(members) for members in seqs]),
            "seq_id": new("int32_t *[]", seqs),
            "logits": new("int8_t[]", batch.logits),
        }
        if batch.patches:
            inputs = np.array([self._input(patch) for patch in batch.patches])
            axes = np.array(list(map(axes_of, batch.positions, batch.patches))).T.ravel().tolist()  # axis by axis
            embeddings = self._ffi.from_buffer("float[]", inputs)
            columns |= {"token": self._ffi.NULL, "embd": embeddings, "pos": new("int32_t[]", axes)}
        return int(self._lib.llama_decode(self._context, new("llama_batch *", {"n_tokens": len(seqs), **columns})[0]))

    def _process(self, batch: Any) -> int:
        lib = self._lib
        rows = zip(batch.tokens, batch.seqs, batch.positions, batch.logits, strict=True)
        with self._ffi.gc(lib.llama_batch_ext_init(self._context), lib.llama_batch_ext_free) as built:
            for i, (token, (seq, *others), pos, wanted) in enumerate(rows):
                patch = batch.patches and batch.patches[i]
                if not (
                    self._add(built, seq, token, patch) == i
                    and all(lib.llama_batch_ext_add_seq(built, i, other) for other in others)
                    and lib.llama_batch_ext_set_pos(built, i, axes_of(pos, patch) if patch else [pos])
                    and lib.llama_batch_ext_set_output_logits(built, i, wanted)
                ):
                    raise Refused(f"llama_batch_ext does not take token {i}")
            return int(lib.llama_process(self._context, lib.LLAMA_PROCESS_TYPE_DECODE, built))

    def _add(self, built: Any, seq: int, token: int, patch: Patch | None) -> int:
        if patch is None:
            return int(self._lib.llama_batch_ext_add_token(built, seq, token))
        data = self._ffi.from_buffer("float[]", self._input(patch))
        return int(self._lib.llama_batch_ext_add_embd(built, seq, {"data": data, "n_rows": 1, "n_embd": len(data)}))

    def _input(self, patch: Patch) -> HostArray:
        return input_of(patch, self._lib.llama_model_n_embd_inp(self._model))

    def _call_for_state(self, verb: str, seq: int | None, form: Mapping[str, bool], *arguments: Any) -> int:
        flags = sum(flag for name, flag in _FLAGS.items() if form.get(name))
        name, which = state_call(verb, seq, flags)
        return self._call(name, *arguments, *which)

    def _call(self, name: str, *arguments: Any) -> int:
        """One of the state calls, which all answer a failure with 0."""
        self._lib.errors.clear()
        if not (result := int(getattr(self._lib, name)(self._context, *arguments))):
            raise Refused(f"{name} returned 0. {self._lib.first_error}".strip())
        return result

    def _require_shift(self) -> None:
        if not self._lib.llama_memory_can_shift(self._memory):
            raise CannotShift("llama_memory_can_shift returned false")


def state_call(verb: str, seq: int | None, flags: int | str = 0) -> tuple[str, tuple[int | str, ...]]:
    """The function's name, and the arguments that say what it is about."""
    if seq is None:
        return f"llama_state_{verb}", ()
    return (f"llama_state_seq_{verb}_ext", (seq, flags)) if flags else (f"llama_state_seq_{verb}", (seq,))


def c_range(*values: int | None) -> list[int]:
    """llama.cpp writes an open end, and every sequence, as -1."""
    return [-1 if value is None else value for value in values]
