"""The number formats of a cache, by ggml's names."""

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "f8_e4m3", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0")
"""From the finest to the coarsest."""
FINE = ("f32", "f16")
"""The others round so much that the exact oracle may miss a lost token."""


def is_quantised(cache_type: str | None) -> bool:
    """Whether it keeps numbers in blocks of 32, with a scale for each."""
    return cache_type is not None and cache_type.startswith(("q", "iq"))


def coarser(keys: str, values: str | None) -> str:
    return max(keys, values or keys, key=CACHE_TYPES.index)
