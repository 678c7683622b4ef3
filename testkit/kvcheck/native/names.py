"""The names that a build knows: its architectures, and its keys of GGUF metadata. `llama.h` lists neither."""

import functools
import re
import subprocess
import sys

from kvcheck.native.build import Build

_LIST = """
import ctypes, sys
name = ctypes.CDLL(sys.argv[1])._Z13llm_arch_name8llm_arch  # llm_arch_name(llm_arch)
name.restype = ctypes.c_char_p
print(*(name(number).decode() for number in range(4096)))
"""


@functools.cache
def architecture_names(build: Build) -> frozenset[str]:
    """Empty if the build hides its C++ functions. Another process asks, since two builds cannot share one."""
    done = subprocess.run([sys.executable, "-IS", "-c", _LIST, build.library], capture_output=True, check=False)
    return frozenset(done.stdout.decode().split()) - {"unknown", "(unknown)"}


@functools.cache
def key_names(build: Build) -> frozenset[str]:
    """Without the architecture's name in front."""
    return frozenset(key.decode() for key in re.findall(rb"%s\.([a-z][a-z0-9_.]{4,})\0", build.library.read_bytes()))
