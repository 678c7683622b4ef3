"""Hypothesis draws the bytes that a whole case is made from."""

import itertools
from collections.abc import Iterator
from typing import Any

import hypothesis
from hypothesis import strategies as st

from kvcheck.cases.case import Case
from kvcheck.errors import UsageError
from kvcheck.fuzz.dice import N_BYTES
from kvcheck.fuzz.maker import CaseMaker
from kvcheck.targets.protocol import Target

USUAL_LENGTH = 16
"""The most moves in a case. A move is one operation, or a few that belong together."""
LONGEST = 1000
_DRAWN_AT_ONCE = 50


def case_strategy(target: Target, arch: str, *, length: int = USUAL_LENGTH, **fixed: Any) -> st.SearchStrategy[Case]:
    """A Hypothesis strategy. Further keywords fix hyperparameters and context options that would be drawn."""
    return _entropy(length).map(CaseMaker(target, arch, fixed))


def entropies(seed: int, length: int) -> Iterator[bytes]:
    """Endless input for a `CaseMaker`, the same for the same seed."""
    for chunk in itertools.count():
        yield from _draw(_entropy(length), seed * 2**32 + chunk)


def _entropy(length: int) -> st.SearchStrategy[bytes]:
    if not 1 <= length <= LONGEST:
        raise UsageError(f"the length of a case must be from 1 to {LONGEST} moves, not {length}")
    return st.binary(min_size=N_BYTES * (length + 1), max_size=N_BYTES * (length + 1))


def _draw(strategy: st.SearchStrategy[bytes], seed: int) -> list[bytes]:
    drawn: list[bytes] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=_DRAWN_AT_ONCE + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(entropy: bytes) -> None:
        drawn.append(entropy)

    collect()
    return drawn[1:]  # the first is always the simplest
