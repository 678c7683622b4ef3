"""Models that llama.cpp computes: one built from a recipe or a shrunk header, and a real file."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.models.gguf.header import Header, parts_of, read_gguf_header
from kvcheck.models.gguf.library import HOW_TO_GET, Observed, complete, observe
from kvcheck.models.gguf.memory import memory_of, needed_options, presumed
from kvcheck.models.gguf.recipes import FAMILIES, NOT_CAUSAL, UNFIT, recipe
from kvcheck.models.gguf.settings import ROPE_SCALING, Variant, given_keys, widened
from kvcheck.models.gguf.shrink import crossable_header, shrunk_header
from kvcheck.models.gguf.writer import write_gguf
from kvcheck.models.sizes import NEVER_CROSSED, Q8_BLOCK
from kvcheck.models.writing import copy_model, draft_of
from kvcheck.native.build import Build, default_build
from kvengine import ModelError

_TINY = 2**23
"""In weights."""


class _GgufModel:
    def __init__(self, header: Header, observed: Observed | None) -> None:
        """`observed` is what llama.cpp has said of the model, if it was there to ask."""
        self.arch = header.arch
        self.n_vocab = header.n_vocab
        with _consistent(f"this {header.arch}"):
            observed = observed or presumed(header)
            self.memory_spec = memory_of(header, observed)
            self.options = needed_options(header, observed)
        self.n_ctx_train = header.metadata.get("context_length")
        self.n_draft_layers = header.metadata.get("nextn_predict_layers", 0)
        self.memory_classes = frozenset(observed.classes)
        self.sees_past_window = "kv_cache_dsv4" in observed.classes or set(observed.windowed) != set(observed.attention)
        self.thresholds = {}
        if top_k := header.metadata.get("attention.indexer.top_k"):
            self.thresholds[f"the choice of {top_k} keys"] = top_k
        self.least_compression = min(filter(None, header.metadata.get("attention.compress_ratios", ())), default=1)
        """The fewest positions that share a compressed key."""
        table = any("GELU" in op or "GEGLU" in op for op in observed.ops)  # it is one of half precision
        self.rounding = "f16" if table and header.rounding == "f32" else header.rounding
        """The narrowest format that llama.cpp passes its activations through."""
        self.unfit = UNFIT.get(self.arch)
        """Why its cache cannot be judged, if it cannot."""
        if header.metadata.get("attention.causal") is False:
            self.unfit = "its metadata asks for attention that is not causal"


class GgufFile(_GgufModel):
    def __init__(self, path: Path, build: Build | None = None) -> None:
        header = read_gguf_header(path)
        self.path = parts_of(path)[0]
        build = _runner_of(header, build)
        super().__init__(header, observe(build, header.arch, self.path) if build else None)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        if len(parts_of(self.path)) > 1:
            raise ModelError(f"{self.path} is one part of a split model: join them with `llama-gguf-split --merge`")
        copy_model(self.path, Path(path), self.arch, dtype)


class TinyGgufModel(_GgufModel):
    def __init__(self, header: Header, seed: int, build: Build | None, variant: Variant) -> None:
        """llama.cpp completes the header, and corrects it. Without llama.cpp, it must be complete."""
        observed, widen = None, variant.widen
        unshaped = [name for name, shape in header.tensors.items() if not all(shape)]
        if build := _runner_of(header, build):
            header, observed = complete(build, header)
            if widen != 1:
                header, observed = complete(build, replace(header, metadata=widened(header.metadata, widen)))
        elif unshaped or widen != 1:
            name = next(iter(unshaped or header.tensors))
            raise ModelError(f"only llama.cpp can say what shape {name} takes in a {header.arch}: {HOW_TO_GET}")
        super().__init__(header := replace(header, metadata={**header.metadata, **variant.keys}), observed)
        self._header, self._seed = header, seed
        layers = self.memory_spec.attention
        self.draws: dict[str, tuple[Any, ...]] = {}
        if any(layer.rope for layer in layers) and "rope.scaling.type" not in header.metadata:
            self.draws["rope_scaling"] = tuple(ROPE_SCALING)
        common = math.gcd(Q8_BLOCK, *(width for layer in layers for width in (layer.key_width, layer.value_width)))
        if build and common < Q8_BLOCK:
            self.draws["widen"] = (widen, widen * Q8_BLOCK // common)
        if self.options:
            self.draws["index_topk"] = (header.metadata["attention.indexer.top_k"], NEVER_CROSSED)

    @classmethod
    def named(cls, arch: str, seed: int, settings: Mapping[str, Any], build: Build | None = None) -> "TinyGgufModel":
        build = build or default_build()
        given, variant = given_keys(arch, settings, recipe(arch, {}), build)
        try:
            return cls(_draft(arch, given, {}), seed, build, variant)
        except ModelError:
            if not (family := build and _family_of(arch, build)):
                raise
        return cls(_draft(arch, given, family), seed, build, variant)

    @classmethod
    def like(cls, path: Path, seed: int, settings: Mapping[str, Any], build: Build | None = None) -> "TinyGgufModel":
        old, build = read_gguf_header(path), build or default_build()
        with _consistent(path):
            given, variant = given_keys(old.arch, settings, old.metadata, build)
            header = shrunk_header(old, given)
        try:
            return cls(header, seed, build, variant)
        except ModelError:  # shrinking goes by the names of the keys, and an architecture may have rules of its own
            if build is None or sum(map(math.prod, old.tensors.values())) > _TINY:
                raise
            return cls(crossable_header(old, given), seed, build, variant)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        with draft_of(Path(path), self.arch, "gguf") as draft:
            write_gguf(draft, self._header, self._seed, dtype)


def _draft(arch: str, given: Mapping[str, Any], family: Mapping[str, Any]) -> Header:
    """In a model with layers that draft tokens, llama.cpp looks at one tensor to see whether each part is there."""
    metadata = recipe(arch, given, family)
    names = ["token_embd.weight"]
    if n_drafting := metadata.get("nextn_predict_layers", 0):
        drafting = range(metadata["block_count"] - n_drafting, metadata["block_count"])
        names += ["blk.0.attn_norm.weight", *(f"blk.{i}.nextn.eh_proj.weight" for i in drafting)]
    return Header(arch, metadata, dict.fromkeys(names, (0,)))


@functools.cache
def _family_of(arch: str, build: Build) -> Mapping[str, Any]:
    """The first with which it runs. A user's settings have no say, so that a wrong one is reported."""
    for family in FAMILIES:
        with contextlib.suppress(ModelError):
            complete(build, _draft(arch, {}, family))
            return family
    return {}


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
