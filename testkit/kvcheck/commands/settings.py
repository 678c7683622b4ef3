"""Reading KEY=VALUE arguments."""

import json
from pathlib import Path
from typing import Any

from kvcheck.cases.case import VERBATIM
from kvcheck.errors import UsageError
from kvcheck.models.served import SERVED


def split_pairs(pairs: list[str] | None, flag: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals and value):
            raise UsageError(f"{flag} takes NAME=VALUE, not {pair!r}")
        if values.setdefault(key, value) != value and flag.endswith("with"):  # it says what is checked
            raise UsageError(f"{flag} {key} is given twice, and only one can count")
        values[key] = value
    return values


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON, numbers joined by commas, or a word."""
    texts = {key.lower().replace("-", "_"): text for key, text in split_pairs(pairs, "--set").items()}
    settings = {key: text if key in VERBATIM else _value(text.lower()) for key, text in texts.items()}
    if "arch" in settings:
        raise UsageError("the architecture is an argument of its own, and not for --set")
    return settings


def model_source(model: Path | None, url: str | None) -> dict[str, Any]:
    """What `--model` gives: a path, or else the name that the server at `--url` knows it by."""
    if model is None:
        return {}
    return {SERVED: model.as_posix()} if url and not model.exists() else {"path": str(model.resolve())}


def _value(text: str) -> Any:
    for spelling in (text, f"[{text}]"):
        try:
            return json.loads(spelling)
        except (ValueError, RecursionError):
            continue
    return text
