"""Asking a llama.cpp build which architectures it has, and how it runs a model."""

import contextlib
import functools
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.recipes import NOT_CAUSAL
from kvcheck.models.user_cache import cache_folder
from kvcheck.native.build import Build
from kvcheck.native.names import architecture_names
from kvengine import ModelError
from kvengine.ext import staged

HOW_TO_GET = "pass --lib with a llama.cpp build, or set $KVCHECK_LLAMA_CPP"
_SECONDS = 120


@dataclass(frozen=True)
class Observed:
    """How llama.cpp runs a model, whatever its metadata says."""

    window: int
    ops: Sequence[str]
    classes: Sequence[str]
    """Those of its memory that write to the log, such as `kv_cache_dsa`."""
    attention: Sequence[int]
    """The layers that read cached keys."""
    states: Sequence[int]
    windowed: Sequence[int] = ()
    """The layers that it has put in a cache for windows."""


@dataclass(frozen=True)
class Fit:
    header: Header | None
    absent: Sequence[str] = ()
    """Tensors that llama.cpp looked for, and loads the model without."""
    observed: Observed | None = None
    failure: str = ""


def causal_architectures(build: Build, recorded: Collection[str]) -> tuple[str, ...]:
    """A build that does not list its architectures is searched for the `recorded` ones."""
    if not (names := architecture_names(build)):
        code = build.library.read_bytes()
        names = frozenset(name for name in recorded if name.encode() + b"\0" in code)
    return tuple(sorted(names - NOT_CAUSAL.keys()))


def observe(build: Build, arch: str, path: Path) -> Observed:
    if (fit := _ask(build, path)).observed is None:
        raise ModelError(f"llama.cpp does not run this {arch}: {fit.failure}")
    return fit.observed


def complete(build: Build, header: Header) -> tuple[Header, Observed]:
    """With the keys and the tensors that llama.cpp needs. It often loads a model without some, and then crashes."""
    tensors = {name: shape if all(shape) else (1,) for name, shape in header.tensors.items()}
    return _completed(build, json.dumps(asdict(replace(header, tensors=tensors))))


@functools.lru_cache(maxsize=64)
def _completed(build: Build, frozen: str) -> tuple[Header, Observed]:
    """The answer takes a second or so, and each worker needs it, so it is also kept in the user's cache."""
    kept = _cache_file(build, frozen)
    with contextlib.suppress(OSError, ValueError):
        answer = json.loads(kept.read_text(encoding="utf-8"))
        return Header.of(answer["header"]), Observed(**answer["observed"])
    header = Header.of(json.loads(frozen))
    with tempfile.TemporaryDirectory() as scratch:  # made here, since an abort cleans nothing up
        fit = _ask(build, path := Path(scratch, "model.gguf"), header, optional="indexer")
        if fit.failure and fit.absent and (fuller := _ask(build, path, fit.header, optional="")).observed:
            fit = fuller
    if not (fit.header and fit.observed):
        raise ModelError(f"llama.cpp does not run this {header.arch}: {fit.failure}{_suspects(header, fit)}")
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with staged(kept) as draft:
            draft.write_text(json.dumps(asdict(fit)), encoding="utf-8")
    return fit.header, fit.observed


def _cache_file(build: Build, frozen: str) -> Path:
    """Another one if the library is built again, or if the code in this folder changes."""
    status = build.library.stat()
    key = hashlib.sha256(f"{build.library.resolve()} {status.st_mtime_ns} {status.st_size} {frozen}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    return cache_folder("headers") / f"{key.hexdigest()[:32]}.json"


def _suspects(given: Header, fit: Fit) -> str:
    added = (
        {key: value for key, value in fit.header.metadata.items() if key not in given.metadata} if fit.header else {}
    )
    listed = ", ".join(f"{key}={value}" for key, value in added.items())
    return listed and f". It asked for these keys, which --set can change: {listed}"


def _ask(build: Build, path: Path, header: Header | None = None, optional: str = "") -> Fit:
    """In a process of its own: see `fit.py`."""
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "kvcheck.models.gguf.fit", build.library, build.header],
            input=json.dumps({"path": str(path), "header": header and asdict(header), "optional": optional}),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Fit(None, failure=f"it takes more than {_SECONDS} seconds")
    last = json.loads(next(reversed(done.stdout.splitlines()), "{}"))
    fitted, absent = last.get("header") and Header.of(last["header"]), last.get("absent", ())
    if not done.returncode:
        return Fit(fitted, absent, Observed(**last["observed"]))
    ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"it ends with status {done.returncode}"
    return Fit(fitted, absent, failure=next(reversed(done.stderr.strip().splitlines()), str(ending)))
