"""Architectures that were in the long tail before they were exact. What was stored of them keeps its meaning."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kvcheck.models.names import exact_name
from kvengine.ext import find_architecture

PROMOTED = ("deepseek32", "gemma4", "glm-dsa", "kimi-linear", "qwen35", "qwen3vl")


def is_promoted(arch: str) -> bool:
    return exact_name(arch) in PROMOTED


def means_exact(arch: str, settings: Mapping[str, Any]) -> bool:
    """Not where the settings have a `format`, or a key of a config or a GGUF file: they are a long-tail model's."""
    if not is_promoted(arch):
        return exact_name(arch) is not None
    own = {field.name for field in dataclasses.fields(find_architecture(arch).hparams)}
    return settings.keys() <= {"seed", *own}
