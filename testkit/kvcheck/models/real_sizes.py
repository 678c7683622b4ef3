"""The settings with which a tiny model that is like a real one keeps that one's window."""

from pathlib import Path
from typing import Any

from kvcheck.models.gguf.header import is_gguf, read_gguf_header
from kvcheck.models.hf.config import POSITIONS, WINDOWS
from kvcheck.models.hf.model import read_config


def real_window(path: Path) -> dict[str, int]:
    """And its context length, which must be longer still."""
    if is_gguf(path):
        values: Any = read_gguf_header(path).metadata
        windows, lengths = ["attention.sliding_window"], ["context_length"]
    else:
        values = read_config(path)
        values = values.get("text_config", values)
        windows, lengths = [*WINDOWS, "attention_chunk_size"], [*POSITIONS]
    return {key: values[key] for key in (*windows, *lengths) if type(values.get(key)) is int}
