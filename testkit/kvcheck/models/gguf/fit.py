"""Having llama.cpp complete a model's header, and say how it runs it. This is a process of its own, as it may abort.

The header is mended until it loads, which needs no list of any architecture's keys or tensors. The arguments are the
library and its header. A request comes on stdin. Each line of stdout is a `Fit`, and the last one is the answer.
"""

import ctypes
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.library import Fit, Observed
from kvcheck.models.gguf.mend import mended, with_tensors
from kvcheck.models.gguf.writer import write_gguf
from kvcheck.native.binding import Library, read_header
from kvcheck.native.build import Build
from kvengine import ModelError

_MOST_ROUNDS = 3000
_NEVER_NEEDED = re.compile(r"\.(input_)?scale$|^(cls|rope_|output\.)|nextn")


class Fitter:
    def __init__(self, build: Build) -> None:
        self._lib = Library(build, read_header(build.header))
        self._ggml = ctypes.CDLL(str(build.ggml("ggml-base")))
        self._ggml.ggml_op_desc.argtypes, self._ggml.ggml_op_desc.restype = [ctypes.c_void_p], ctypes.c_char_p

    def fits(self, path: Path, header: Header | None, optional: str) -> Iterator[Fit]:
        """With a header, `path` is where to write it, and it gains the optional tensors that match `optional`."""
        if header is None:
            yield Fit(None, observed=self._observed(self._load(path)))
            return
        for _ in range(_MOST_ROUNDS):
            write_gguf(path, header, seed=0)
            model = self._load(path, with_drafts=any(".nextn." in name for name in header.tensors))
            asked = self._logged(r"loading tensor (\S+)")
            absent = [name for name in asked if name not in header.tensors and not _NEVER_NEEDED.search(name)]
            if not model:
                header = mended(header, self._lib.first_error, asked)
            elif wanted := [name for name in absent if re.search(optional, name)]:
                header = with_tensors(header, wanted)
                self._lib.llama_model_free(model)
            else:
                yield Fit(header, absent)
                yield Fit(header, absent, self._observed(model))
                return
        raise ModelError(self._lib.first_error)

    def _load(self, path: Path, *, with_drafts: bool = False) -> Any:
        params = self._lib.llama_model_default_params()
        params.devices = self._no_devices = self._lib.ffi.new("void *[]", 1)
        if with_drafts and hasattr(params, "load_mtp"):
            params.load_mtp = True
        self._lib.errors.clear()
        self._lib.log = []
        return self._lib.llama_model_load_from_file(bytes(path), params)

    def _logged(self, pattern: str) -> list[str]:
        return list(dict.fromkeys(re.findall(pattern, "".join(self._lib.log or ()), re.MULTILINE)))

    def _observed(self, model: Any) -> Observed:
        lib, ffi = self._lib, self._lib.ffi
        ops = set()

        def note(tensor: Any, ask: bool, user_data: Any) -> bool:
            ops.add(self._ggml.ggml_op_desc(int(ffi.cast("uintptr_t", tensor))).decode())
            return not ask

        params = lib.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
        params.cb_eval = ffi.cast("void *", callback := ffi.callback("bool(void *, bool, void *)", note))  # noqa: F841
        tokens = ffi.new("int32_t[]", [0, 1])
        context = model and lib.llama_init_from_model(model, params)
        if context and not lib.llama_get_memory(context):
            raise ModelError("it has no cache")
        if not context or lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(tokens))):
            raise ModelError(lib.first_error or "a decode fails")
        classes = self._logged(r"^llama_((?:kv_cache|memory)\w*)[:,] (?:creating|layer)")
        if "memory_recurrent" in classes and self._logged("creating indexer KV cache"):  # it logs from a lambda
            classes.append("memory_hybrid_idx")
        _, *after_the_full_cache = re.split(r"creating\s+SWA KV cache", "".join(lib.log or ()))
        return Observed(
            window=lib.llama_model_n_swa(model),
            ops=sorted(ops),
            classes=classes,
            attention=sorted({int(n) for n in self._logged(r"^llama_kv_cache\w*:[ -]+layer +(\d+): (?:dev|reuse)")}),
            states=sorted({int(n) for n in self._logged(r"^llama_\w+(?:recurrent|state)[:,] layer +(\d+): dev")}),
            windowed=sorted({int(n) for n in re.findall(r"layer +(\d+): dev", "".join(after_the_full_cache))}),
        )


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        fitter = Fitter(Build(*map(Path, sys.argv[1:])))
        header = request["header"] and Header.of(request["header"])
        for fit in fitter.fits(Path(request["path"]), header, request["optional"]):
            print(json.dumps(dataclasses.asdict(fit)), flush=True)
    except (ModelError, UsageError) as failure:
        sys.exit(str(failure))
