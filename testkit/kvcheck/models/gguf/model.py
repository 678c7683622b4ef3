"""Models that llama.cpp computes: one built from a recipe or a shrunk header, and a real file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvcheck.models.gguf.header import Header, read_gguf_header
from kvcheck.models.gguf.library import HOW_TO_GET, ask_llama_cpp
from kvcheck.models.gguf.recipes import NOT_CAUSAL, UNFIT, on_request, recipe
from kvcheck.models.gguf.shrink import shrunk_header
from kvcheck.models.gguf.writer import write_gguf
from kvcheck.models.settings import matched, require_counts
from kvcheck.models.sizes import SOME_ROPE, require_layers
from kvcheck.models.writing import copy_model, draft_of
from kvcheck.native.build import Build, default_build
from kvengine import ModelError
from kvengine.ext import AttentionSpec, MemorySpec, StateSpec, Window, unknown

_ALIASES = {
    "n_layer": ("block_count",),
    "n_embd": ("embedding_length",),
    "n_head": ("attention.head_count",),
    "n_head_kv": ("attention.head_count_kv",),
    "n_vocab": ("vocab_size",),
    "window": ("attention.sliding_window",),
}
_OPTIONAL: dict[str, Any] = {
    "attention.key_length": 0,
    "attention.value_length": 0,
    "leading_dense_block_count": 0,
    "rope.dimension_count": 0,
    "rope.freq_base": 0.0,
    "rope.scaling.type": "",
    "rope.scaling.factor": 0.0,
    "rope.scaling.original_context_length": 0,
    "vocab_size": 0,
}
"""Keys that may be set on any model, each with a value of its type."""
_ROPE_SCALING: dict[str, dict[str, Any]] = {
    "none": {},
    "linear": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
    "yarn": {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
}
"""The keys that the setting `rope_scaling` stands for, as it does in an exact architecture."""


class _GgufModel:
    def __init__(self, header: Header, observed: Mapping[str, Any]) -> None:
        """`observed` is what llama.cpp has said of the model, if it was there to ask."""
        self.arch = header.arch
        self.n_vocab = header.n_vocab
        with _consistent(f"this {header.arch}"):
            window = observed.get("window", header.metadata.get("attention.sliding_window"))
            self.memory_spec = _memory_of(header, window)
        table = any("GELU" in op or "GEGLU" in op for op in observed.get("ops", ()))  # it is one of half precision
        self.rounding = "f16" if table and header.rounding == "f32" else header.rounding
        """The narrowest format that llama.cpp passes its activations through."""
        self.unfit = UNFIT.get(self.arch)
        """Why its cache cannot be judged, if it cannot."""
        if header.metadata.get("attention.causal") is False:
            self.unfit = "its metadata asks for attention that is not causal"


class GgufFile(_GgufModel):
    def __init__(self, path: Path, build: Build | None = None) -> None:
        header = read_gguf_header(path)
        build = _runner_of(header, build)
        super().__init__(header, ask_llama_cpp(build, header.arch, {"path": str(path)}) if build else {})
        self.path = path

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        copy_model(self.path, Path(path), self.arch, dtype)


class TinyGgufModel(_GgufModel):
    def __init__(self, header: Header, seed: int, build: Build | None) -> None:
        """llama.cpp completes the header, and corrects it. Without llama.cpp, it must be complete."""
        observed: dict[str, Any] = {}
        unshaped = [name for name, shape in header.tensors.items() if not all(shape)]
        if build := _runner_of(header, build):
            tensors = {**header.tensors, **dict.fromkeys(unshaped, (1,))}
            observed = ask_llama_cpp(
                build, header.arch, {"arch": header.arch, "metadata": header.metadata, "tensors": tensors}
            )
            header = Header(header.arch, observed["metadata"], {k: tuple(v) for k, v in observed["tensors"].items()})
        elif unshaped:
            raise ModelError(f"only llama.cpp can say what shape {unshaped[0]} takes in a {header.arch}: {HOW_TO_GET}")
        super().__init__(header, observed)
        self._header, self._seed = header, seed
        scalable = (
            any(layer.rope for layer in self.memory_spec.attention) and "rope.scaling.type" not in header.metadata
        )
        self.draws = {"rope_scaling": tuple(_ROPE_SCALING)} if scalable else {}

    @classmethod
    def named(cls, arch: str, seed: int, settings: Mapping[str, Any], build: Build | None = None) -> "TinyGgufModel":
        usual = recipe(arch, {})
        metadata = recipe(arch, _given(arch, settings, on_request(usual) | usual))
        return cls(Header(arch, metadata, {"token_embd.weight": (0,)}), seed, build)

    @classmethod
    def like(cls, path: Path, seed: int, settings: Mapping[str, Any], build: Build | None = None) -> "TinyGgufModel":
        old = read_gguf_header(path)
        with _consistent(path):
            header = shrunk_header(old, _given(old.arch, settings, old.metadata))
        return cls(header, seed, build)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        with draft_of(Path(path), self.arch, "gguf") as draft:
            write_gguf(draft, self._header, self._seed, dtype)


def _runner_of(header: Header, build: Build | None) -> Build | None:
    return None if header.arch in NOT_CAUSAL else build or default_build()


@contextlib.contextmanager
def _consistent(source: object) -> Iterator[None]:
    """Around arithmetic on metadata, whose values can be of any type and size."""
    try:
        yield
    except ModelError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ModelError(f"the metadata of {source} is not consistent: {type(error).__name__}: {error}") from None


def _given(arch: str, settings: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp takes a value only in its key's own type."""
    settings = dict(settings)
    if (scaling := settings.pop("rope_scaling", "none")) not in tuple(_ROPE_SCALING):
        raise ModelError(unknown("rope_scaling", scaling, _ROPE_SCALING))
    settings = _ROPE_SCALING[scaling] | settings
    known = _OPTIONAL | dict(metadata)
    prefix = f"{arch}.".replace("-", "_")
    given = matched({key.replace("-", "_").removeprefix(prefix): v for key, v in settings.items()}, known, _ALIASES)
    require_counts(given, ("block_count", "embedding_length", "vocab_size"))
    require_layers(given.get("block_count"), "block_count")
    for key, value in given.items():
        kind = type(known[key][0] if isinstance(known[key], list) else known[key])
        items = [
            float(v) if kind is float and type(v) is int else v for v in (value if isinstance(value, list) else [value])
        ]
        kinds = (int, bool) if key.endswith("_pattern") else (kind,)
        if not items or any(type(v) not in kinds or (type(v) is int and not 0 <= v < 2**31) for v in items):
            wanted = {int: "a whole number from 0", float: "a number", bool: "true or false"}.get(kind, "text")
            raise ModelError(f"{key} must be {wanted}, not {value!r}")
        given[key] = items if isinstance(value, list) else items[0]
    return given


def _memory_of(header: Header, window_size: int | None) -> MemorySpec:
    """Enough for the contract, but not for the exact oracle. It does not say which of the layers have the window."""
    window = Window(window_size, chunked=header.arch == "llama4") if window_size else None
    learned = header.tensors.get("position_embd.weight")
    attention, states = [], []
    for layer in range(header.metadata["block_count"] - header.metadata.get("nextn_predict_layers", 0)):
        names, n_head = header.names_in(layer), header.of_layer("attention.head_count", layer)
        if any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in names):
            states.append(StateSpec(layer, "state", ()))
        n_head_kv = header.of_layer("attention.head_count_kv", layer)
        if n_head and n_head_kv != 0 and any(name.startswith("attn_output") for name in names):
            usual = header.metadata["embedding_length"] // n_head
            key, value = (header.metadata.get(f"attention.{part}_length", usual) for part in ("key", "value"))
            rope = None if learned else SOME_ROPE
            attention.append(AttentionSpec(layer, n_head_kv or n_head, key, value, key**-0.5, rope, window))
    return MemorySpec(tuple(attention), tuple(states), learned[0] if learned else MemorySpec().n_positions)
