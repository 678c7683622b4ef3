"""Who says what a server's logprobs should be: the exact oracle, or else the server itself without its cache."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from kvcheck.cases.case import ContextOptions
from kvcheck.errors import Unsupported
from kvcheck.models.catalogue import AnyModel, is_trained
from kvcheck.oracle.history import History, Sequence
from kvcheck.oracle.jitter import Jitter
from kvcheck.oracle.texts import Node, entries, logprob_error, texts_of
from kvcheck.oracle.tolerance import MOST_SHIFTS, tolerance
from kvcheck.targets.serving.client import Answer, Client
from kvcheck.targets.serving.protocol import Features
from kvengine import Model

_USUAL_SCALE = 4.0
"""Taken as the size of logits that we cannot see. A trained model's are about this large, or larger."""


class Mark(NamedTuple):
    """How far one token's logprobs are off, relative to `scale`, the root mean square of its logits."""

    i: int
    error: float
    tolerance: float
    scale: float


class Judge(Protocol):
    disturbs: bool
    """Whether asking changes the server's cache, and so must wait for the end of the case."""

    def marks(self, answer: Answer, index: int) -> Iterator[Mark | None]:
        """For the tokens of one completion. None stands for one that is left out, as its experts nearly tie."""


class _Rounding:
    def __init__(self, model: AnyModel, features: Features) -> None:
        self._features = features
        self._history = History.empty(model, ContextOptions(cache_type=features.cache_type))

    def _tolerance(self, length: int) -> float:
        shifts = MOST_SHIFTS * self._features.shifts
        sequence = Sequence(tuple(entries([0], length - 1)), n_shifts=shifts, peak=length)
        return tolerance(self._history, sequence, self._features.arithmetic)


class ExactJudge(_Rounding):
    disturbs = False

    def __init__(self, model: Model, features: Features) -> None:
        super().__init__(model, features)
        self._model, self._texts, self._trained = model, texts_of(model), is_trained(model)

    def marks(self, answer: Answer, index: int) -> Iterator[Mark | None]:
        text, n_prompt, visible = answer.text(index), len(answer.query.prompt), self._features.visible
        path = self._texts.path(text[:-1]) if answer.completions[index] else []
        jitter = self._jitter(path)
        for i, token in enumerate(answer.completions[index]):
            seen = visible(text[: n_prompt + i])
            if len(seen) < n_prompt + i:  # the context has shifted
                jitter = self._jitter(path := self._texts.path(seen))
            node = path[len(seen) - 1]
            if token.logprob is None:
                if answer.query.seed is not None or self._trained:  # its stop token is barred
                    continue
                # An accepted draft, which says only that it was the likeliest.
                token = token._replace(logprob=float(node.logits.max() - np.logaddexp.reduce(node.logits)))  # noqa: PLW2901
            allowed, scale = self._tolerance(n_prompt + i), float(np.sqrt(np.mean(node.logits**2)))
            record, error = node.entry.record, logprob_error(node.logits, *token)
            tied = record.margin <= allowed
            yield None if tied else Mark(i, error, jitter.allowed(record, error, allowed, allowed), scale)

    def _jitter(self, path: list[Node]) -> Jitter:
        jitter = Jitter(self._model, self._features.cache_type)
        jitter.decoded([((), [node.entry for node in path])])
        return jitter


class UncachedJudge(_Rounding):
    """Each token costs a request, so it takes the first and the last."""

    disturbs = True

    def __init__(self, model: AnyModel, features: Features, client: Client) -> None:
        if "cache" not in features.fields:
            raise Unsupported(f"there is no exact oracle for {model.arch}, and this server cannot leave its cache out")
        arithmetic = dataclasses.replace(features.arithmetic, trained=True)
        super().__init__(model, dataclasses.replace(features, arithmetic=arithmetic))
        self._client = client

    def marks(self, answer: Answer, index: int) -> Iterator[Mark | None]:
        tokens, n_prompt = answer.completions[index], len(answer.query.prompt)
        for i in sorted({0, len(tokens) - 1}) if tokens else ():
            text, id = self._features.visible(answer.text(index)[: n_prompt + i]), f"{answer.query.id}.{index}.{i}"
            self._client.request(id, text, cache=False)
            self._client.wait()
            again = self._client.answers[id]
            if again.reused:
                raise Unsupported("the server used its cache for a request that forbade it, so it cannot judge itself")
            wanted = [token.top for token in again.completions[0]]
            if errors := [one - other for top in wanted for one, other in zip(tokens[i].top, top, strict=False)]:
                error = np.nan_to_num(np.sqrt(np.mean(np.square(errors))), nan=np.inf) / _USUAL_SCALE
                yield Mark(i, float(error), self._tolerance(len(text)), _USUAL_SCALE)
