"""The models of far cases: cheap, long enough, and sharp at any position."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

from kvcheck.models.protocol import AnyModel, is_trained
from kvcheck.oracle.tolerance import Arithmetic
from kvengine import EngineError, Model
from kvengine.ext import Architecture, HParams, Source

MOST_IN_A_TABLE = 8192
"""Of positions, for a model that learns one vector for each."""
_MOST_WHERE_DEAR = 64
"""The largest size for a model from a file, and for self-replay."""
_MOST_WHERE_SPARSE = 1025
"""Among more keys, some selection is sure to be a near tie, and no row after that can be judged."""


def is_too_dear(n_tokens: int, model: AnyModel, self_replay: bool) -> bool:
    if self_replay or not isinstance(model, Model) or is_trained(model):
        return n_tokens > _MOST_WHERE_DEAR
    return bool(model.memory_spec.indexers) and n_tokens > _MOST_WHERE_SPARSE


def far_hparams(model: AnyModel, given: Collection[str], position: int, arithmetic: Arithmetic) -> dict[str, Any]:
    """`position` is the highest that the model's context length should allow for."""
    if not isinstance(model, Model) or is_trained(model):
        return {}
    fewer = _two_layers(model.architecture, model.hparams)
    hparams = {**fewer} if fewer.keys().isdisjoint(given) else {}
    if position > model.hparams.n_ctx_train:
        hparams["n_ctx_train"] = MOST_IN_A_TABLE
    if arithmetic.exact_halves and (ropes := [layer.rope for layer in model.memory_spec.attention if layer.rope]):
        # With this base each frequency is half the one before, and float32 holds the angles exactly.
        bases = [name for name in vars(model.hparams) if name.endswith("rope_base")]
        hparams |= dict.fromkeys(bases, 2 ** max(len(rope.frequencies) for rope in ropes))
    return hparams


@functools.lru_cache(maxsize=64)
def _two_layers(architecture: Architecture[Any], usual: HParams) -> Mapping[str, Any]:
    """Hyperparameters for a cheaper model with the same kinds of layer, if one of the drawn values gives that."""

    def kinds(hparams: HParams) -> set[object]:
        spec = architecture.create_memory(hparams)
        return {*((a.window, a.rope, a.source) for a in spec.attention), *((s.name, s.shape) for s in spec.states)}

    for name, values in type(usual).draws().items() if usual.n_layer > 2 else ():
        for change in ({name: value, "n_layer": 2} for value in values[1:]):
            with contextlib.suppress(EngineError):
                if kinds(architecture.load_hparams(Source(change))) == kinds(usual):
                    return change
    return {}
