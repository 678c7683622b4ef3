"""A Hypothesis state machine over a target's memory."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from kvcheck.cases.ops import Op
from kvcheck.errors import Unsupported
from kvcheck.generate.memory_cases import draw_setup
from kvcheck.generate.recipe import Recipe
from kvcheck.properties.checker import Checker
from kvcheck.properties.drawing import drawn, moves
from kvcheck.protocols.memory import Target
from kvcheck.registry.choice import as_target

_named_target = functools.cache(as_target)


class MemoryMachine(RuleBasedStateMachine):
    """Subclass it, set these attributes, and add rules and invariants that use `self.checker`."""

    target: ClassVar[Target | str] = "engine"
    arch: ClassVar[str] = "llama"
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Hyperparameters and context options that are not drawn."""
    self_replay: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self._target = _named_target(self.target) if isinstance(self.target, str) else as_target(self.target)
        self._settings = self.fixed
        self._checker: Checker | None = None

    @property
    def checker(self) -> Checker:
        """If an `initialize` rule of yours uses it before `choose` has run, it has the default options."""
        if self._checker is None:
            self._checker = Checker(self._target, self.arch, self_replay=self.self_replay, **self._settings)
        return self._checker

    @initialize(settings=st.runner().flatmap(lambda self: self._setups()))
    def choose(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    @rule(ops=st.runner().flatmap(lambda self: self._moves()))
    def move(self, ops: Sequence[Op]) -> None:
        with _rejecting_unsupported():
            for op in ops:
                self.checker.step(op)

    def teardown(self) -> None:
        if self._checker is not None:
            with _rejecting_unsupported():
                self._checker.close()

    def _setups(self) -> st.SearchStrategy[Mapping[str, Any]]:
        setups = drawn(functools.partial(draw_setup, self._target, Recipe(self.arch, self.fixed)))
        return setups.map(lambda case: {**case.model, **case.context.changed()})

    def _moves(self) -> st.SearchStrategy[list[Op]]:
        with _rejecting_unsupported():
            return moves(self.checker)


@contextlib.contextmanager
def _rejecting_unsupported() -> Iterator[None]:
    """Such an example is no failure and no pass. If all are, Hypothesis says so."""
    try:
        yield
    except Unsupported as reason:
        hypothesis.event(f"unsupported: {reason}")
        hypothesis.reject()
