"""Mending a header that llama.cpp does not load. Each failed load names one key or tensor that is wrong."""

import re
from collections.abc import Collection
from dataclasses import replace

from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.keys import with_key
from kvcheck.models.gguf.recipes import companions
from kvengine import ModelError
from kvengine.ext import Shape

_ITEM_TYPES = {"i32": "u64", "u64": "f32"}
"""llama.cpp says that a list has the wrong type, but not which is right. So each has a next one to try."""
_SIZED_BY = {
    "ffn_gate_inp.weight": "expert_count",
    "attn_gate.weight": "attention.head_count",
    "output.weight": "vocab_size",
}
"""Some architectures take a size from these tensors, and do not say what they expect."""


def mended(header: Header, error: str, asked: Collection[str]) -> Header:
    """`asked` has the tensors that llama.cpp looked for. Raises `ModelError` if nothing can be done."""
    new = _with_other_keys(header, error.replace(f" {header.arch}.", " ")) or _with_other_tensors(header, error, asked)
    if new is None or new == header:
        raise ModelError(error)
    return new


def with_tensors(header: Header, names: Collection[str]) -> Header:
    return replace(header, tensors={**{name: _first_guess(header, name) for name in names}, **header.tensors})


def _with_other_keys(header: Header, error: str) -> Header | None:
    metadata = header.metadata
    if found := re.search(
        r"array key not found in model: (\S+)|key (\S+) has wrong type \w+ but expected type arr", error
    ):
        metadata = with_key(metadata, key := found[1] or found[2])
        if not isinstance(value := metadata[key], list):
            layers = range(1, metadata["block_count"] + 1)
            metadata[key] = [bool(i % max(value, 1)) if "window_pattern" in key else value for i in layers]
        return replace(header, metadata=metadata)
    if found := re.search(r"key not found(?: in model)?: (\S+)", error):
        return replace(header, metadata=with_key(metadata, found[1]))
    if re.search(r"n_expert must|_(exps|inp)\S* has wrong shape; expected [\d, ]*\b0\b", error):
        return replace(header, metadata=with_key(metadata, "expert_count"))
    if found := re.search(r"key (\S+) has wrong type \w+ but expected type ([uif]\d+|bool)", error):
        return replace(header, types={**header.types, found[1]: found[2]})
    if (found := re.search(r"(\S+) has wrong array element type (\w+)", error)) and found[2] in _ITEM_TYPES:
        return replace(header, types={**header.types, found[1]: _ITEM_TYPES[found[2]]})
    return None


def _with_other_tensors(header: Header, error: str, asked: Collection[str]) -> Header | None:
    if found := re.search(r"missing tensor '([^']+)'|tensor '([^']+)' not found", error):
        name = found[1] or found[2]
        kind = _kind(name)
        return with_tensors(header, [name, *(name.replace(kind, k) for k in companions(header.arch).get(kind, ()))])
    if found := re.search(r"tensor '([^']+)' has wrong shape; expected ([\d, ]+), got", error):
        shape = tuple(int(size) for size in reversed(found[2].split(",")))
        if not all(shape):
            raise ModelError(f"the tensor {found[1]} would have the shape {shape}, so a key for its size is missing")
        return replace(header, tensors={**header.tensors, found[1]: shape})
    if found := re.search(r"(\S+) has \d+ rows, too few .*\((\d+)\)", error):
        return replace(header, tensors={**header.tensors, found[1]: (int(found[2]), 1)})
    if "wrong number of tensors" in error and asked:
        return replace(header, tensors={name: shape for name, shape in header.tensors.items() if name in asked})
    return None


def _first_guess(header: Header, name: str) -> Shape:
    """That of the same tensor in an earlier layer, if there is one."""
    rows = header.of_layer(_SIZED_BY.get(_kind(name), ""), 0)
    usual = (rows, header.metadata["embedding_length"]) if rows else (1,)
    return next((shape for other, shape in header.tensors.items() if _kind(other) == _kind(name)), usual)


def _kind(name: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", name)
