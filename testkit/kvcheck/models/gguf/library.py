"""Asking a llama.cpp build which architectures it has, and how it runs a model."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from kvcheck.models.gguf.recipes import NOT_CAUSAL
from kvcheck.native.build import Build
from kvengine import ModelError

HOW_TO_GET = "pass --lib with a llama.cpp build, or set $KVCHECK_LLAMA_CPP"
_SECONDS = 120


@functools.cache
def causal_architectures(build: Build) -> tuple[str, ...]:
    """`llama.h` has no list of architectures. So take the `gguf` package's names that the library holds."""
    import gguf

    code = build.library.read_bytes()
    names = set(gguf.MODEL_ARCH_NAMES.values()) - NOT_CAUSAL.keys()
    return tuple(sorted(name for name in names if name.encode() + b"\0" in code))


def ask_llama_cpp(build: Build, arch: str, request: Mapping[str, Any]) -> dict[str, Any]:
    """In a process of its own: see `fit.py`."""
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:  # made here, since an abort cleans nothing up
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "kvcheck.models.gguf.fit", build.library, build.header],
                input=json.dumps({**request, "scratch": scratch}),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=environment,
                timeout=_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ModelError(f"llama.cpp did not run this {arch} within {_SECONDS} seconds") from None
    if done.returncode:
        cause = next(reversed(done.stderr.strip().splitlines()), f"it ended with status {done.returncode}")
        raise ModelError(f"llama.cpp does not run this {arch}: {cause}")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return answer
