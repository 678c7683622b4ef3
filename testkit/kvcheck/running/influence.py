"""Probing a window by influence, at either level: which tokens can change the logits, and which cannot."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.checks.check import Influence
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.history import sees
from kvcheck.protocols.serving import Text
from kvcheck.running.trial import filler
from kvengine import EngineError, Model

_MOST_TOKENS = 256
_FAR_BACK = 60


def with_one_layer(case: Case) -> Case | None:
    """On a model that can be probed, if its own can be cut down to that. Only an exact one surely has no window."""
    model, cut = case.build_model(), replace(case, model={**case.model, "n_layer": 1})
    try:
        is_worth_it = bool(model.memory_spec.windows) or isinstance(model, Model)
        if not is_worth_it or not _is_one_layer(cut.build_model()):
            return None
        return cut if cut.build_model().memory_spec.windows == model.memory_spec.windows else None
    except EngineError:
        return None


def influences(
    model: AnyModel, distance: Callable[[Text, Text], float], tolerance: float, capacity: int
) -> Iterator[Influence]:
    """`distance` is that between the target's last rows for two texts."""
    window = next(iter(model.memory_spec.windows), None)
    last = window.size + 2 if window else min(_FAR_BACK, capacity - 2)
    text = filler(min(last + 1, _MOST_TOKENS), min(model.n_vocab, 127))

    def effect_of(pos: int) -> float:
        return distance(text, (*text[:pos], (text[pos] + 50) % min(model.n_vocab, 127), *text[pos + 1 :]))

    if window is None:
        if isinstance(model, Model) and _is_one_layer(model) and last > 0:
            yield Influence(window=None, inside=effect_of(0))
    elif not _is_one_layer(model):
        yield Influence(window=window, obstacle="self-replay can probe it only where a model of one window layer runs")
    elif last >= min(capacity - 1, _MOST_TOKENS):
        yield Influence(window=window, obstacle="it is too long to probe")
    else:
        oldest = next(pos for pos in range(last + 1) if sees(window, last, pos))
        yield Influence(window=window, inside=effect_of(oldest), outside=effect_of(oldest - 1), tolerance=tolerance)


def _is_one_layer(model: AnyModel) -> bool:
    """With more, a token outside the window reaches the last through those between."""
    spec = model.memory_spec
    return len(spec.attention) == 1 and not (spec.states or spec.indexers or getattr(model, "sees_past_window", False))
