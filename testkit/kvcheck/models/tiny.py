"""Building a tiny model."""

import functools
import math
from typing import Any

from kvcheck.models.tokenizer import favour_ascii, tiny_tokenizer
from kvcheck.models.weights import random_values
from kvengine import Model, ModelError
from kvengine.ext import Architecture, HostArray, HParams, Source, Weight, find_architecture

MOST_WEIGHTS = 500_000_000


def tiny_model(arch: str, seed: int = 0, **hparams: Any) -> Model:
    """A model of this architecture, with its smallest meaningful hyperparameters except those given.

    The same arguments give the same bytes everywhere.
    """
    if type(seed) is not int:
        raise ModelError(f"the seed must be a whole number, not {seed!r}")
    architecture = find_architecture(arch)
    return _build(architecture, architecture.load_hparams(Source(hparams)), seed)


@functools.lru_cache(maxsize=64)
def _build(architecture: Architecture[Any], hparams: HParams, seed: int) -> Model:
    n_weights = sum(math.prod(weight.shape) for weight in architecture.load_tensors(hparams))
    if n_weights > MOST_WEIGHTS:
        raise ModelError(f"that would be {n_weights:,} weights, and a random model may have {MOST_WEIGHTS:,} at most")
    tokenizer = tiny_tokenizer(hparams.n_vocab)
    head = "token_embd.weight" if hparams.tied else "output.weight"

    def values(weight: Weight) -> HostArray:
        array = random_values(weight, seed)
        return favour_ascii(array) if weight.name == head and tokenizer else array

    return Model(architecture, hparams, values, tokenizer=tokenizer)
