"""How a build's llama-server divides its cache among slots. Builds differ, so a running one is asked."""

import contextlib
import functools
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Died, tiny_model
from kvcheck.ext import Options
from kvcheck.targets.llama_cpp.backend import Placement
from kvcheck.targets.llama_cpp.cache_types import flashes
from kvcheck.targets.llama_cpp.server import LlamaServer
from kvcheck.targets.llama_cpp.server_help import help_of, not_started
from kvcheck.targets.llama_cpp.server_options import flags

_THAT_DIVIDE = ("n_ctx", "n_seq_max", "kv_unified", "kv_unified_per_slot")


@dataclass(frozen=True)
class Slots:
    count: int
    capacity: int
    """Of each."""
    are_unified: bool


def slots_of(program: Path, model: AnyModel, options: Options) -> Slots:
    """A tiny model stands in for any with its kind of memory."""
    spec = model.memory_spec
    arch = "llama" if not spec.states else "granitehybrid" if spec.attention else "mamba"
    dividing = {name: options[name] for name in _THAT_DIVIDE if name in options}
    return _slots(program, arch, flash_attn=flashes(options), **dividing)  # some builds pad a cache further for that


@functools.cache
def _slots(program: Path, arch: str, **options: Any) -> Slots:
    with _started(program, arch, options) as server:
        props = server.call("/props")
    count = props["total_slots"]
    # Slots that the server adds of its own accord share one cache.
    are_unified = bool(options["kv_unified"]) or count > (options["n_seq_max"] or 1)
    return Slots(count, props["default_generation_settings"]["n_ctx"], are_unified)


@functools.cache
def forks(program: Path, n_seq_max: int | None) -> bool:
    """Whether a request can have several completions. Some builds ignore the field, and some need slots asked for."""
    with _started(program, "llama", {"n_ctx": 1024, "n_seq_max": n_seq_max}) as server:
        return isinstance(server.call("/completion", {"prompt": [1], "n_predict": 1, "n_cmpl": 2, "seed": 1}), list)


@contextlib.contextmanager
def _started(program: Path, arch: str, options: Options) -> Iterator[LlamaServer]:
    words = " ".join(flags(help_of(program), {"cache_type": "f32", "flash_attn": False, **options}, Placement()))
    try:
        server = LlamaServer(
            shlex.quote(str(program)), "model.gguf", words, ascii_only=False, cwd=Path(_folder(arch).name)
        )
    except Died as death:
        raise not_started(death.how, death.log) from None
    with contextlib.closing(server):
        yield server


@functools.cache
def _folder(arch: str) -> "tempfile.TemporaryDirectory[str]":
    """With a model that sets no limit to a slot."""
    folder = tempfile.TemporaryDirectory()
    tiny_model(arch, n_ctx_train=2**24).save(Path(folder.name, "model.gguf"))
    return folder
