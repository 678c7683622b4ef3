"""The devices that ggml finds, whatever their backend, and the switches that each backend reads."""

import functools
import json
import re
import subprocess
import sys
from typing import NamedTuple

from kvcheck.errors import UsageError
from kvcheck.native.build import Build

_LIST = """
import ctypes, json, os, sys
def function(path, name, returns, *takes):
    return ctypes.CFUNCTYPE(returns, *takes)(("ggml_backend_" + name, ctypes.CDLL(path)))
ggml, base, folder = sys.argv[1:]
pointer, text, size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t
if not function(ggml, "reg_count", size)():
    function(ggml, "load_all_from_path", None, text)(os.fsencode(folder))
found = []
for i in range(function(ggml, "dev_count", size)()):
    device = function(ggml, "dev_get", pointer, size)(i)
    backend = function(base, "reg_name", text, pointer)(function(base, "dev_backend_reg", pointer, pointer)(device))
    name, description = (function(base, "dev_" + each, text, pointer)(device) for each in ("name", "description"))
    found.append([each.decode(errors="replace") for each in (name, backend, description)])
print("\\n" + json.dumps(found))
"""
_ON_THE_HOST = ("cpu", "blas", "amx", "zendnn")
_USUAL_NAMES = {"mtl": "metal", "rocm": "hip"}
_LIKELIEST = ("FUSION", "GRAPH", "ASYNC", "CONCURRENCY")


class Device(NamedTuple):
    name: str
    """As in "Vulkan0"."""
    backend: str
    """As in "vulkan"."""
    description: str


@functools.cache
def devices_in(build: Build) -> tuple[Device, ...]:
    """Another process asks, since a started driver does not survive a fork."""
    command = [sys.executable, "-IS", "-c", _LIST, build.ggml("ggml"), build.ggml("ggml-base"), build.library.parent]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        why = next(reversed(done.stderr.strip().splitlines()), f"exit status {done.returncode}")
        raise UsageError(f"{build.library} cannot list its devices: {why}")
    return tuple(
        Device(name, _USUAL_NAMES.get(backend.lower(), backend.lower()), description)
        for name, backend, description in json.loads(done.stdout.splitlines()[-1])
        if backend.lower() not in _ON_THE_HOST
    )


@functools.cache
def switches_in(build: Build, backend: str) -> tuple[str, ...]:
    """The environment variables that turn a part of it off, by the names in its library. The likeliest cures first."""
    libraries = [*build.library.parent.glob(f"*ggml-{backend}.*")][:1]
    code = b"".join(path.read_bytes() for path in (*libraries, build.library))
    names = {name.decode() for name in re.findall(rb"\0((?:GGML|LLAMA)_\w*DISABLE\w*)(?=\0)", code)}
    return tuple(sorted(names, key=lambda name: (not any(word in name for word in _LIKELIEST), name)))
