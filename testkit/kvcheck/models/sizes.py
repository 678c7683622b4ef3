"""What every shrunk model has in common: its sizes, and which of its layers it keeps."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from kvengine import ModelError
from kvengine.ext import Rope

N_VOCAB = 288
HEAD_WIDTH = 16
WINDOW = 8
ROPE_THRESHOLD = 64
N_POSITIONS = 512
"""The length of a table of positions."""
N_EXPERT = 2
TOP_K = 8
"""The keys that sparse attention selects."""
BLOCK = 4
"""The tokens that it selects or compresses as one."""
NEVER_CROSSED = 2048
"""More keys than a sequence of a drawn case holds."""
Q8_BLOCK = 32
N_INDEXER_HEAD = 32
"""A key's score is a sum of rectified terms, one a head. With few, scores tie at zero, and the cells' order decides."""
MOST_LAYERS = 1024
"""In a model that is read, or shrunk. Both work layer by layer, so this is checked first."""
SOME_ROPE = Rope((1.0,))
"""In a long-tail model's memory spec, where it matters only whether keys are rotated."""


def lowered(ceilings: Mapping[str, int], key: str, value: Any) -> Any:
    """A whole number, or each in a list, is lowered to the ceiling of the first pattern that its key matches."""
    ceiling = next((ceiling for pattern, ceiling in ceilings.items() if re.fullmatch(pattern, key)), None)
    if ceiling is not None and isinstance(value, list):
        return [lowered(ceilings, key, each) for each in value]
    return min(value, ceiling) if ceiling is not None and type(value) is int else value


def few_heads(n_head: int, n_head_kv: int) -> tuple[int, int]:
    """Query heads and key heads that are grouped as these are: not at all, all in one, or up to four in a group."""
    if n_head_kv >= n_head:
        return 4, 4
    return (4, 1) if n_head_kv == 1 else (2 * min(max(n_head // n_head_kv, 2), 4), 2)


def few_layers(kinds: Sequence[Hashable], *, periodic: bool = False, count: int | None = None) -> list[int]:
    """The first layer of each kind, and at least two. `count` asks for more or fewer.

    A `periodic` model works out a layer's kind from its index, so it keeps every layer up to those.
    """
    firsts = sorted({kinds.index(kind) for kind in kinds})
    kept = list(range(firsts[-1] + 1)) if periodic else firsts
    count = count or max(len(kept), min(len(kinds), 2))
    spare = [layer for layer in range(len(kinds)) if layer not in kept]
    kept = sorted([*kept, *spare][:count])
    return [kept[i % len(kept)] for i in range(count)]


def require_layers(count: Any, key: str) -> None:
    if type(count) is int and count > MOST_LAYERS:
        raise ModelError(f"{key} is {count:,}, and a model may have {MOST_LAYERS:,} layers at most")


def require_tiny(arch: str, n_weights: int) -> None:
    """Asked before any weight is allocated."""
    if n_weights > 2**28:
        raise ModelError(f"this {arch} would have {n_weights:,} weights, which is not tiny")
