"""What a report draws after each step of a case, whatever its level."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias


class Shade(enum.Enum):
    HELD = enum.auto()
    NEW = enum.auto()
    FADED = enum.auto()
    ALERT = enum.auto()


class Mark(NamedTuple):
    letter: str
    """For plain text."""
    shade: Shade
    meaning: str
    """For the legend."""


Picture: TypeAlias = Mapping[str, Mapping[int, Mark]]
"""Lanes, such as sequences, by their labels. Each has a mark at some positions."""
