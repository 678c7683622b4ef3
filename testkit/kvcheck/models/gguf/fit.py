"""Having llama.cpp complete a model's header, and say how it runs it. This is a process of its own, as it may abort.

Each failed load names one key or tensor that is missing, or one shape that is wrong. So the header is mended until
it loads, which needs no list of any architecture's tensors.
The arguments are the library and its header. The request comes on stdin, and the answer goes to stdout.
"""

import ctypes
import dataclasses
import json
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.recipes import companions, on_request
from kvcheck.models.gguf.writer import write_gguf
from kvcheck.native.binding import Library, read_header
from kvcheck.native.build import Build
from kvengine import ModelError
from kvengine.ext import Shape

_MOST_ROUNDS = 3000


class Fitter:
    def __init__(self, build: Build) -> None:
        self._lib = Library(build, read_header(build.header))
        self._ggml = ctypes.CDLL(str(build.ggml("ggml-base")))
        self._ggml.ggml_op_desc.argtypes, self._ggml.ggml_op_desc.restype = [ctypes.c_void_p], ctypes.c_char_p

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        if "path" in request:
            return self._observed(self._load(Path(request["path"])))
        header = Header(request["arch"], request["metadata"], {k: tuple(v) for k, v in request["tensors"].items()})
        with tempfile.TemporaryDirectory(dir=request["scratch"]) as folder:
            for _ in range(_MOST_ROUNDS):
                write_gguf(path := Path(folder, "model.gguf"), header, seed=0)
                if model := self._load(path):
                    return {"metadata": header.metadata, "tensors": header.tensors, **self._observed(model)}
                header = _mended(header, self._lib.first_error)
        raise ModelError(self._lib.first_error)

    def _load(self, path: Path) -> Any:
        params = self._lib.llama_model_default_params()
        params.devices = self._no_devices = self._lib.ffi.new("void *[]", 1)
        self._lib.errors.clear()
        return self._lib.llama_model_load_from_file(bytes(path), params)

    def _observed(self, model: Any) -> dict[str, Any]:
        """The window that it uses, whatever the metadata says, and the ops that a decode runs."""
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
        if not context or lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(tokens))):
            raise ModelError(lib.first_error or "a decode fails")
        return {"window": lib.llama_model_n_swa(model), "ops": sorted(ops)}


def _mended(header: Header, error: str) -> Header:
    if found := re.search(r"key not found(?: in model)?: (\S+)", error):
        key = found[1].removeprefix(f"{header.arch}.")
        if key in (spare := on_request(header.metadata)) and key not in header.metadata:
            return dataclasses.replace(header, metadata={**header.metadata, key: spare[key]})
    elif found := re.search(r"missing tensor '([^']+)'|tensor '([^']+)' not found", error):
        name = found[1] or found[2]
        kind = name.split(".", 2)[-1]
        names = [name, *(name.replace(kind, other) for other in companions(header.arch).get(kind, ()))]
        return dataclasses.replace(header, tensors={**header.tensors, **{n: _first_guess(header, n) for n in names}})
    elif found := re.search(r"tensor '([^']+)' has wrong shape; expected ([\d, ]+), got", error):
        shape = tuple(int(size) for size in reversed(found[2].split(",")))
        if all(shape):
            return dataclasses.replace(header, tensors={**header.tensors, found[1]: shape})
    raise ModelError(error)


def _first_guess(header: Header, name: str) -> Shape:
    """That of the same tensor in an earlier layer, if there is one."""
    kind = name.split(".", 2)[-1]
    return next((shape for other, shape in header.tensors.items() if other.split(".", 2)[-1] == kind), (1,))


if __name__ == "__main__":
    try:
        print(json.dumps(Fitter(Build(*map(Path, sys.argv[1:]))).answer(json.load(sys.stdin))))
    except (ModelError, UsageError) as failure:
        sys.exit(str(failure))
