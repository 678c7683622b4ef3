"""The settings with which a tiny model that is like a real one keeps that one's window."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck.models.gguf.header import is_gguf, read_gguf_header
from kvcheck.models.hf.config import POSITIONS, WINDOWS
from kvcheck.models.hf.model import read_config


def real_window(path: Path) -> dict[str, int]:
    """With its context length, which must be longer still."""
    if is_gguf(path):
        return _numbers(read_gguf_header(path).metadata, ("attention.sliding_window", "context_length"))
    config = read_config(path)
    config = config.get("text_config", config)
    settings = _numbers(config, (*WINDOWS, "attention_chunk_size", *POSITIONS))
    if type(period := config.get("sliding_window_pattern")) is int:  # mlx-lm needs a whole period of layers
        settings["num_hidden_layers"] = period
    return settings


def _numbers(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, int]:
    return {key: values[key] for key in keys if type(values.get(key)) is int}
