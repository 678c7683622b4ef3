"""Hypothesis strategies, for properties of your own."""

import functools
from typing import Any

from hypothesis import strategies as st

from kvcheck.cases.case import Case
from kvcheck.generate.recipe import USUAL_LENGTH, Recipe
from kvcheck.levels import level_of
from kvcheck.properties.drawing import drawn, moves, operations
from kvcheck.protocols.memory import Target
from kvcheck.registry.choice import as_target

__all__ = ["cases", "moves", "operations"]


def cases(target: Target | str, arch: str, *, length: int = USUAL_LENGTH, **fixed: Any) -> st.SearchStrategy[Case]:
    """Whole cases. Further keywords fix hyperparameters and context options that would be drawn."""
    made = as_target(target)
    return drawn(functools.partial(level_of(made).draw, made, Recipe(arch, fixed, length)))


case_strategy = cases
