"""The further sessions of a target that the self-replay oracle asks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.checks.check import Failed
from kvcheck.errors import Unsupported
from kvcheck.oracle import history
from kvcheck.oracle.history import Entry, History, Record
from kvcheck.oracle.replay_plan import Planner, Route, decode_of, has_patches, moved, plain_options
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.protocols.driver import Driver
from kvcheck.protocols.memory import Target
from kvcheck.running.guard import Watcher, aside, guarded
from kvcheck.running.remembering import once
from kvengine.ext import HostArray

_SHORT = 96
"""A history of one decode up to this long is computed afresh. Others continue a session, so the cost stays linear."""
_FAR = 2039
"""A position that cases hardly reach. It is prime, so that it starts no block of any size."""


class ReplaySessions:
    def __init__(self, target: Target, case: Case, watch: Watcher) -> None:
        self._target = target
        self._model = case.build_model()
        self._case, self._watch = case, watch
        self._empty = History.empty(self._model, plain_options(case))
        self._capabilities = target.capabilities(self._model, self._empty.options)
        self.planner = Planner(case, self._capabilities.objection, self._is_relative)
        self._sessions: dict[Record, tuple[Driver, ContextOptions]] = {}
        """By the token that each decoded last."""
        self._cleanup = contextlib.ExitStack()

    def run(self, route: Route, follows: Record | None, steps: Sequence[Operation]) -> HostArray:
        with self._as_reference(route.ops):
            if not route.earlier and route.run[0].pos == 0 and not has_patches(route.run) and self._forward:
                tokens = [entry.record.token for entry in route.run]
                return self._checked(self._forward(tokens), len(tokens))
            afresh = not steps or (not route.earlier and len(route.run) <= _SHORT)
            driver, options = (
                self._sessions.pop(follows) if follows in self._sessions else (None, self._case.memory_options)
            )
            if driver is None or afresh or len(route.entries) > options.n_ctx:
                if driver is not None:
                    driver.close()
                steps, options = route.ops, plain_options(self._case, route.ops)
                driver = self._open(options)
            self._sessions[route.run[-1].record] = driver, options
            if len(self._sessions) > self._case.memory_options.n_seq_max + 1:
                self._sessions.pop(next(iter(self._sessions)))[0].close()
            return self._send(driver, steps)

    def last_row(self, text: tuple[int, ...]) -> HostArray:
        """In a session of its own, whose cache holds all the tokens but that one."""
        ops = [Decode((Feed((0,), text[:-1], 0),)), Decode((Feed((0,), text[-1:], len(text) - 1),))]
        with self._as_reference(ops), contextlib.closing(self._open(plain_options(self._case, ops))) as driver:
            return self._send(driver, ops)

    def close(self) -> None:
        self._cleanup.close()
        while self._sessions:
            self._sessions.popitem()[1][0].close()

    def _is_relative(self) -> bool:
        return once(self._target, self._model, (_FAR, self._empty.options), self._measure_relative)

    def _measure_relative(self) -> bool:
        """Without any shift. A config does not reliably say."""
        near = [Entry(Record(i * 37 % self._model.n_vocab, i), i) for i in range(12)]
        far = moved(near, _FAR)
        if not self.planner.allows((), [decode_of(far)]):
            return not self._model.memory_spec.attention
        answers = []
        for run in (near, far):
            with self._as_reference([decode_of(run)]), contextlib.closing(self._open(self._empty.options)) as driver:
                answers.append(self._send(driver, [decode_of(run)]))
        allowed = tolerance(self._empty, history.Sequence(peak=_FAR), self._capabilities.arithmetic)
        return bool(relative_errors(*answers).max() <= allowed)

    @functools.cached_property
    def _forward(self) -> Callable[[Sequence[int]], ArrayLike] | None:
        session = self._target.open(self._model, self._empty.options)
        self._cleanup.callback(Driver(session, self._capabilities).close)
        return getattr(session, "forward", None)

    def _open(self, options: ContextOptions) -> Driver:
        return Driver(self._target.open(self._model, options), self._capabilities)

    def _send(self, driver: Driver, ops: Sequence[Operation]) -> HostArray:
        """The logits of the last operation, a decode. Each decode names its start, so the driver needs no history."""
        results = [driver.send(self._empty, op) for op in ops]
        assert isinstance(ops[-1], Decode)
        return self._checked(results[-1], len(ops[-1].feeds[0].tokens))

    def _checked(self, logits: ArrayLike, n_rows: int) -> HostArray:
        rows = np.array(logits, np.float64)
        if rows.shape != (n_rows, self._model.n_vocab) or not np.isfinite(rows).all():
            raise Unsupported("self-replay has no reference: its logits are not finite, or have the wrong shape")
        return rows

    @contextlib.contextmanager
    def _as_reference(self, ops: Sequence[Operation]) -> Iterator[None]:
        """A reference that fails proves nothing about the case."""
        try:
            with (
                aside(self._watch, self._case.aside(ops, plain_options(self._case, ops))),
                guarded(),
            ):
                yield
        except Failed as failed:
            raise Unsupported(f"self-replay has no reference: {failed.failure.message}") from None
