"""A Hugging Face config.json."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kvengine._errors import ModelError

_MOST_BYTES = 1 << 24


def read_hf_config(path: Path) -> dict[str, Any]:
    """In whichever encoding an editor has left it. It is sure to name a `model_type`."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise ModelError(f"{path.name} is too large to be a config, which may have {_MOST_BYTES:,} bytes at most")
    try:
        config = json.loads(content)  # from bytes, so that a BOM, UTF-16 or UTF-32 is detected
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ModelError(f"{path.name} has no model_type")
    return config


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With nested keys joined by dots."""
    for key, value in config.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def nested(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in items:
        *parents, last = key.split(".")
        functools.reduce(lambda level, parent: level.setdefault(parent, {}), parents, config)[last] = value
    return config
