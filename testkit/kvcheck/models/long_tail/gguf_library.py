"""Reaching llama.cpp. Its binding belongs to the target, a layer above, so that is named here and never imported."""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.models.long_tail.gguf_recipes import NOT_CAUSAL
from kvengine import ModelError

HOW_TO_GET = "pass --lib with a llama.cpp build, or set $KVCHECK_LLAMA_CPP"
_TARGET = "kvcheck.targets.llama_cpp"
_SECONDS = 120


def find_library() -> Path | None:
    """None if there is no build. A build that was named, and is not there, is an error."""
    try:
        return Path(importlib.import_module(f"{_TARGET}.locate").find_build().library)
    except UsageError:
        if os.environ.get("KVCHECK_LLAMA_CPP"):
            raise
        return None


def causal_architectures() -> tuple[str, ...]:
    """Those of the build at hand. Empty if there is none."""
    library = find_library()
    return _named_in(library) if library else ()


@functools.cache
def _named_in(library: Path) -> tuple[str, ...]:
    """`llama.h` has no list of architectures. So take the `gguf` package's names that the library holds."""
    import gguf

    code = library.read_bytes()
    names = set(gguf.MODEL_ARCH_NAMES.values()) - NOT_CAUSAL.keys()
    return tuple(sorted(name for name in names if name.encode() + b"\0" in code))


def ask_llama_cpp(arch: str, request: Mapping[str, Any]) -> dict[str, Any]:
    """See `fit.py`, beside the binding."""
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:  # made here, since an abort cleans nothing up
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", f"{_TARGET}.fit"],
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
