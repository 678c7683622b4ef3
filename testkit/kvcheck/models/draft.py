"""A draft model for speculative decoding."""

import functools

import numpy as np

from kvengine import Model
from kvengine.ext import HostArray, Weight


@functools.lru_cache(maxsize=8)
def draft_model(model: Model) -> Model:
    """The same model with noise in its head, so that some of its drafts are accepted and some are not."""
    head = "token_embd.weight" if model.hparams.tied else "output.weight"

    def values(weight: Weight) -> HostArray:
        array = model.weights[weight.name]
        return array * np.random.default_rng(0).uniform(0.5, 1.5, array.shape) if weight.name == head else array

    return Model(model.architecture, model.hparams, values, tokenizer=model.tokenizer)
