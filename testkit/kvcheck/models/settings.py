"""Matching a user's settings to the keys of a config."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kvengine import ModelError
from kvengine.ext import unknown


def matched(settings: Mapping[str, Any], keys: Collection[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """By their own names, in any letter case. An alias stands for the first of its keys that the config has."""
    spellings = {key.lower(): key for key in keys}
    for alias, meanings in aliases.items():
        spellings.setdefault(alias, next((key for key in meanings if key in keys), ""))
    for name in settings:
        if not spellings.get(name.lower()):
            raise ModelError(unknown("setting", name, [key for key, meaning in spellings.items() if meaning]))
    return {spellings[name.lower()]: value for name, value in settings.items()}


def require_counts(settings: Mapping[str, Any], keys: Collection[str]) -> None:
    """Other sizes are worked out from these."""
    for key in settings.keys() & keys:
        if type(settings[key]) is not int or not 1 <= settings[key] <= 2**20:
            raise ModelError(f"{key} must be a whole number from 1 to {2**20:,}, not {settings[key]!r}")
