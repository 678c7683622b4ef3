"""Folders for the files that a target makes of a model, so that its cases need not write them again."""

import functools
import tempfile
from pathlib import Path

from kvcheck.models.protocol import AnyModel


def place_for(model: AnyModel, purpose: str) -> Path:
    """The same for the same arguments, while they are among the latest. It is empty at first."""
    return Path(_kept(model, purpose).name)


@functools.lru_cache(maxsize=16)
def _kept(model: AnyModel, purpose: str) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory()
