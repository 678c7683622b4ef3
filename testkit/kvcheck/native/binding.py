"""A cffi binding made from a build's own `llama.h`, since its structs change from one build to the next."""

import contextlib
import ctypes
import functools
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import cffi
import pcpp

from kvcheck.errors import UsageError
from kvcheck.native.build import Build

_LOG_ERROR = 4


@functools.cache
def header_code(header: Path) -> str:
    """Without comments. Strings are matched too, since one with a web address in it would look like a comment."""
    text = header.read_text(encoding="utf-8-sig", errors="replace")
    return re.sub(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', lambda match: match[1] or " ", text, flags=re.DOTALL)


@functools.cache
def read_header(header: Path) -> cffi.FFI:
    """Needs no compiler, and none of ggml's headers: `llama.h` takes only enums and pointers from them."""
    preprocessor = pcpp.Preprocessor()
    preprocessor.line_directive = None
    preprocessor.parse(re.sub(r"(?m)^\s*#\s*include.*$", "", header_code(header)))
    output = io.StringIO()
    preprocessor.write(output)
    code = re.sub(r"\benum\s+gg(?:ml|uf)_\w+", "int", output.getvalue())
    code = re.sub(r"=\s*GGML_\w+", "", code)  # values of enums that kvcheck does not use
    pointers = sorted(set(re.findall(r"(?<!struct )\bgg(?:ml|uf)_\w+", re.sub(r"\s+", " ", code))))
    ffi = cffi.FFI()
    try:
        ffi.cdef("".join(f"typedef void * {name};\n" for name in pointers) + code)
    except (cffi.CDefError, cffi.FFIError) as error:
        raise UsageError(f"{header} cannot be parsed: {error}") from None
    return ffi


class Library:
    """The loaded library. Its functions and constants are attributes, under their C names."""

    def __init__(self, build: Build, ffi: cffi.FFI) -> None:
        self.ffi: Any = ffi
        if sys.platform == "win32":
            os.add_dll_directory(str(build.library.parent))
        try:
            self._lib = ffi.dlopen(str(build.library))
        except OSError as error:
            raise UsageError(f"{build.library} cannot be loaded: {error}") from None
        if not hasattr(self._lib, "llama_get_memory"):
            raise UsageError(f"{build.library} is older than the llama_memory interface; use build 6191 or later")
        self.errors: list[str] = []
        self.log: list[str] | None = None
        """Every message, while this is a list."""
        self._log = self.ffi.callback("void(int, const char *, void *)", self._on_log)
        self.llama_log_set(self.ffi.cast("void *", cast(Any, self._log)), ffi.NULL)
        self._build = build
        _load_backends(build)
        self.llama_backend_init()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lib, name)

    @property
    def first_error(self) -> str:
        """Since `errors` was last cleared. Later ones only repeat that something failed."""
        return next(iter(self.errors), "")

    def device(self, name: str) -> Any:
        """For `llama_model_params.devices`."""
        if not (address := self._ggml("ggml", "dev_by_name", ctypes.c_char_p)(name.encode())):
            raise UsageError(f"{self._build.library} no longer finds the device {name}")
        return self.ffi.cast("void *", address)

    def add_rpc_server(self, address: str) -> None:
        """Its device gets the next of the names RPC0, RPC1 and so on."""
        backend = self._ggml("ggml", "reg_by_name", ctypes.c_char_p)(b"RPC")
        look_up = self._ggml("ggml-base", "reg_get_proc_address", ctypes.c_void_p, ctypes.c_char_p)
        if not (add := backend and look_up(backend, b"ggml_backend_rpc_add_server")):
            raise UsageError(f"{self._build.library} cannot add an RPC server; build it with -DGGML_RPC=ON")
        server = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(add)(address.encode())
        self._ggml("ggml", "register", ctypes.c_void_p)(server)

    @contextlib.contextmanager
    def logging(self) -> Iterator[list[str]]:
        self.log = []
        try:
            yield self.log
        finally:
            self.log = None

    def _ggml(self, library: str, name: str, *takes: Any) -> Any:
        """One of the `ggml_backend_` functions, which `llama.h` does not declare."""
        loaded = ctypes.CDLL(str(self._build.ggml(library)))
        return ctypes.CFUNCTYPE(ctypes.c_void_p, *takes)((f"ggml_backend_{name}", loaded))

    def _on_log(self, level: int, text: Any, user_data: Any) -> None:
        if self.log is not None:
            self.log.append(self.ffi.string(text).decode(errors="replace"))
        if level == _LOG_ERROR:
            self.errors.append(self.ffi.string(text).decode(errors="replace").strip())


def _load_backends(build: Build) -> None:
    """A build with GGML_BACKEND_DL has no backend until it is told to look for them."""
    with contextlib.suppress(OSError, AttributeError):
        ggml = ctypes.CDLL(str(build.ggml("ggml")))
        if ggml.ggml_backend_reg_count() == 0:
            ggml.ggml_backend_load_all_from_path(os.fsencode(build.library.parent))
