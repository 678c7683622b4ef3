"""Architectures that were in the long tail before they were exact. What was stored of them keeps its meaning."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kvcheck.models.names import canonical_name, exact_name, in_long_tail
from kvcheck.native.build import Build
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


def name_for(arch: str, settings: Mapping[str, Any], model_format: str | None, build: Build | None) -> str:
    """In the long tail, two spellings of an exact architecture may be two models, as gemma4 and gemma4_text are."""
    if is_promoted(arch) and not means_exact(arch, settings):
        return in_long_tail(arch, model_format, build)[0]
    return canonical_name(arch, model_format, build)
