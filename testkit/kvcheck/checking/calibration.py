"""Telling a model that the target computes differently from a cache that is wrong.

The same tokens go in by each route that the target has. If none agrees with the oracle, the arithmetic differs where
`forward` departs too, where a setting of the rotation is the cause, or where the first few rows are wrong in a way that
no edit of the history explains. Any other target that agrees at first and then departs has a fault in its cache.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

from kvcheck.cases.case import PATH_SETTINGS, Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Batching
from kvcheck.cases.outcome import Cause, Kind, Outcome
from kvcheck.errors import Unsupported
from kvcheck.models.catalogue import AnyModel
from kvcheck.oracle.replay_plan import plain_options
from kvcheck.targets.protocol import Capabilities, Target
from kvengine import ModelError

T = TypeVar("T")
Run = Callable[[Target, Case], Outcome]
"""Runs a case against the exact oracle, without probes, and explains wrong logits."""

_SHORT, _LONG = 4, 40

_measured: weakref.WeakKeyDictionary[AnyModel, dict[Hashable, tuple[object, Any]]] = weakref.WeakKeyDictionary()


def once(target: object, model: AnyModel, what: Hashable, measure: Callable[[], T]) -> T:
    known = _measured.setdefault(model, {})
    if (id(target), what) not in known:
        known[id(target), what] = target, measure()  # the target is kept so that no other takes its id
    result: T = known[id(target), what][1]
    return result


def other_arithmetic(target: Target, case: Case, run: Run) -> tuple[str, ...] | None:
    """None if the target has the oracle's arithmetic. Otherwise the settings, if any, without which it would."""
    plain = replace(case, ops=(), context=plain_options(case))
    return once(target, case.build_model(), plain.context, functools.partial(_calibrate, target, plain, run))


def _calibrate(target: Target, plain: Case, run: Run) -> tuple[str, ...] | None:
    departures = []
    for cacheless, outcome in _routes(target, plain, run):
        if _agrees(outcome):
            return None
        if outcome.failure and outcome.failure.kind is Kind.WRONG_LOGITS:
            departures.append((cacheless, outcome.failure))
    if not departures:
        return None
    latest = max((failure for _, failure in departures), key=lambda failure: failure.pos or 0)
    others = _without_each_setting(plain)
    causes = {name: other for name, other in others if any(_agrees(each) for _, each in _routes(target, other, run))}
    differs = (
        any(cacheless and failure.pos == latest.pos for cacheless, failure in departures)
        or any(_rotations(other) != _rotations(plain) for other in causes.values())
        or ((latest.pos or 0) < _SHORT and latest.cause is Cause.UNEXPLAINED)
    )
    return tuple(causes) if differs else None


def _routes(target: Target, plain: Case, run: Run) -> Iterator[tuple[bool, Outcome]]:
    """The same tokens in one batch, one by one, and without a cache. The flag marks the last."""
    model = plain.build_model()
    tokens = tuple((7 + 37 * i) % model.n_vocab for i in range(min(_LONG, model.memory_spec.n_positions)))
    batch = Decode((Feed((0,), tokens),))
    yield False, run(target, replace(plain, ops=(batch,)))
    yield False, run(target, replace(plain, ops=tuple(batch.unbatched(Batching.MULTI_TOKEN))))
    yield True, run(_Cacheless(target), replace(plain, ops=(batch,)))


def _agrees(outcome: Outcome) -> bool:
    return (
        not outcome.failure
        and not outcome.unsupported
        and outcome.tally.n_decodes > 0
        and outcome.sent == outcome.steps
    )


def _without_each_setting(plain: Case) -> Iterator[tuple[str, Case]]:
    for name in [name for name in plain.model if name not in (*PATH_SETTINGS, "seed")]:
        other = replace(plain, model={key: value for key, value in plain.model.items() if key != name})
        try:
            other.build_model()
        except ModelError:
            continue
        yield name, other


def _rotations(case: Case) -> set[object]:
    return {layer.rope for layer in case.build_model().memory_spec.attention}


class _Cacheless:
    """A target whose one decode is a call of another's `forward`."""

    def __init__(self, target: Target) -> None:
        self.name, self._target = target.name, target

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        return Capabilities(ops=("decode",), arithmetic=self._target.capabilities(model, options).arithmetic)

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        session = self._target.open(model, options)
        close = getattr(session, "close", lambda: None)
        if not hasattr(session, "forward"):
            close()
            raise Unsupported("the session has no forward")
        return SimpleNamespace(decode=lambda batch: session.forward(batch.tokens), close=close)
