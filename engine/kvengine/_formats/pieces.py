"""SentencePiece's BPE. GGUF ranks its merges by a score for each token, and Hugging Face lists them."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kvengine._spec.tokenizer import Tokenizer

SENTENCEPIECE = "sentencepiece"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
"""The kinds of token. GGUF numbers them as SentencePiece does."""
_SPACE = "\u2581"


def is_a_byte(token: str) -> bool:
    return re.fullmatch("<0x[0-9A-F]{2}>", token) is not None


def scores_of(tokenizer: Tokenizer) -> list[float]:
    """The earlier a merge makes a token, the higher."""
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed([*enumerate(tokenizer.merges)])}
    return [-float(ranks.get(token, len(tokenizer.merges))) for token in tokenizer.tokens]


def merges_of(tokens: Sequence[str], scores: Sequence[float], special: Collection[int]) -> tuple[str, ...]:
    """Every way to make a token of two others."""
    ordinary = {token: scores[id] for id, token in enumerate(tokens) if id not in special and " " not in token}
    best_first = sorted(ordinary, key=lambda token: -ordinary[token])
    pairs = ((token[:i], token[i:]) for token in best_first for i in range(1, len(token)))
    return tuple(f"{left} {right}" for left, right in pairs if left in ordinary and right in ordinary)


def steps_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """For tokenizer.json: what comes before the merges, and after them."""
    encoding: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoding: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if tokenizer.adds_space:
        encoding.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def adds_a_space(file: Mapping[str, Any]) -> bool:
    """tokenizer.json says so in one of two places."""
    normalizers, splitter = (file.get("normalizer") or {}).get("normalizers", ()), file.get("pre_tokenizer") or {}
    by_the_splitter = splitter.get("type") == "Metaspace" and splitter.get("prepend_scheme") != "never"
    return by_the_splitter or any(step["type"] == "Prepend" for step in normalizers)
