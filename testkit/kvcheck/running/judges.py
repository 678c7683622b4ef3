"""Who says what a server's logprobs should be: the exact oracle, or else the server itself without its cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.requests import has_images
from kvcheck.checks.check import ComparedToken, Distance
from kvcheck.checks.logits import NEAR_TIE, NO_LOGPROB
from kvcheck.errors import Unsupported
from kvcheck.models.adapter import adapted
from kvcheck.models.protocol import AnyModel, is_trained
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.history import History, Record, Sequence
from kvcheck.oracle.jitter import Jitter
from kvcheck.oracle.texts import Node, entries, logprob_error, texts_of
from kvcheck.oracle.tolerance import MOST_SHIFTS, OVER_FIRST_TOKENS, ROUNDING, Arithmetic, tolerance
from kvcheck.protocols.client import N_TOP, Answer, Client, Token
from kvcheck.protocols.serving import Features
from kvengine import Model

_NO_LOGPROB = Distance(obstacle=NO_LOGPROB)
USUAL_SCALE = 4.0
"""Taken as the size of logits that we cannot see. A trained model's are about this large, or larger."""


class Judge(Protocol):
    disturbs: bool
    """Whether asking changes the server's cache, and so must wait for the end of the case."""

    def compare(self, answer: Answer, index: int) -> Iterator[ComparedToken]:
        """Each token of one completion."""


class _Rounding:
    """The tolerance follows the server's measured noise, between a floor and what its declarations allow."""

    def __init__(self, model: AnyModel, features: Features, noise: Callable[[], float]) -> None:
        self._features, self._noise = features, noise
        self._history = History.empty(model, ContextOptions(cache_type=features.cache_type))

    def _tolerance(self, length: int, arithmetic: Arithmetic, *, tame: bool = False) -> float:
        shifts = MOST_SHIFTS if self._features.shifts else 0
        sequence = Sequence(tuple(entries([0], length - 1)), n_shifts=shifts, peak=length)
        return tolerance(self._history, sequence, arithmetic, tame=tame)

    def _unrounded(self) -> Arithmetic:
        declared = self._features.arithmetic
        return declared if declared.half_sums else dataclasses.replace(declared, rounding="f32")


class ExactJudge(_Rounding):
    disturbs = False

    def __init__(self, model: Model, features: Features, noise: Callable[[], float]) -> None:
        super().__init__(model, features, noise)
        self._model, self._texts, self._trained = model, texts_of(model), is_trained(model)

    def compare(self, answer: Answer, index: int) -> Iterator[ComparedToken]:
        text, n_prompt, visible = answer.text(index), len(answer.query.prompt), self._features.visible
        path = self._texts.path(text[:-1]) if answer.completions[index] else []
        jitter = self._jitter(path)
        for i, (token, logprob, top) in enumerate(answer.completions[index]):
            seen = visible(text[: n_prompt + i])
            if len(seen) < n_prompt + i:  # the context has shifted
                path = self._texts.path(seen)
                jitter = self._jitter(path)
            logits, record = path[len(seen) - 1].logits, path[len(seen) - 1].entry.record
            ceiling = self._tolerance(n_prompt + i, self._features.arithmetic)
            if logprob is None and (answer.query.seed is not None or self._trained):  # there, the stop token is barred
                yield ComparedToken(i, _NO_LOGPROB)
            elif record.margin <= ceiling:
                yield ComparedToken(i, Distance(obstacle=NEAR_TIE))
            else:
                wanted = tuple((np.sort(logits)[: -N_TOP - 1 : -1] - np.logaddexp.reduce(logits)).tolist())
                error = logprob_error(logits, token, wanted[0] if logprob is None else logprob, top)
                distance = Distance(error, self._allowed(jitter, record, error, n_prompt + i, ceiling))
                if logprob is None and not top and not distance.is_wrong:  # it has only been shown to be the likeliest
                    distance = _NO_LOGPROB
                yield ComparedToken(i, distance, scale=float(np.sqrt(np.mean(logits**2))), wanted=wanted)

    def _allowed(self, jitter: Jitter, record: Record, error: float, length: int, ceiling: float) -> float:
        floor = self._tolerance(length, self._unrounded(), tame=True)
        if floor == ceiling or error <= floor / 2:
            return jitter.allowed(record, error, floor, floor)
        floor = min(max(floor, OVER_FIRST_TOKENS * self._noise()), ceiling)
        return jitter.allowed(record, error, floor, ceiling, self._noise() / 2)

    def _jitter(self, path: list[Node]) -> Jitter:
        jitter = Jitter(self._model, self._features.cache_type)
        jitter.decoded([((), [node.entry for node in path])])
        return jitter


class _ByAdapter:
    disturbs = False

    def __init__(self, model: Model, features: Features, noise: Callable[[], float]) -> None:
        self._judge = functools.cache(lambda name: ExactJudge(adapted(model, name), features, noise))

    def compare(self, answer: Answer, index: int) -> Iterator[ComparedToken]:
        return self._judge(answer.query.adapter).compare(answer, index)


class UncachedJudge(_Rounding):
    """Each token costs a request, so it takes the first and the last."""

    disturbs = True

    def __init__(self, model: AnyModel, features: Features, noise: Callable[[], float], client: Client) -> None:
        if "cache" not in features.fields:
            raise Unsupported(f"only self-replay can judge {model.arch}, and this server cannot leave its cache out")
        arithmetic = dataclasses.replace(features.arithmetic, trained=True)
        super().__init__(model, dataclasses.replace(features, arithmetic=arithmetic), noise)
        self._client = client

    def compare(self, answer: Answer, index: int) -> Iterator[ComparedToken]:
        n_tokens = len(answer.completions[index])
        for i in range(n_tokens):
            if i in (0, n_tokens - 1):
                yield ComparedToken(i, self._distance(answer, index, i), scale=USUAL_SCALE)
            else:
                yield ComparedToken(i, Distance(obstacle="self-replay asks only about the first and the last token"))

    def _distance(self, answer: Answer, index: int, i: int) -> Distance:
        id = f"{answer.query.id}.{index}.{i}"
        text = self._features.visible(answer.text(index)[: len(answer.query.prompt) + i])
        self._client.request(id, text, cache=False, adapter=answer.query.adapter, images=answer.query.images)
        self._client.wait()
        again = self._client.answers[id]
        if again.reused:
            raise Unsupported("the server used its cache for a request that forbade it, so it cannot judge itself")
        error = apart(answer.completions[index][i:], again.completions[0])
        if error is None:
            return _NO_LOGPROB
        floor, ceiling = (self._tolerance(len(text), each) for each in (self._unrounded(), self._features.arithmetic))
        if floor == ceiling or error <= floor / 2:
            return Distance(error, floor)
        # With no oracle to measure a row by, no sample bounds the rounding of a rare one. It can only show that the
        # server computes in float32. Two routes that agree to the last bit show nothing.
        return Distance(error, floor if 0 < self._noise() < ROUNDING["f32"] / 2 else ceiling)


def apart(one: list[Token], other: list[Token]) -> float | None:
    """The distance of two completions' first tokens, if both have logprobs."""
    errors = [a - b for a, b in zip(one[0].top, other[0].top, strict=False)] if one and other else []
    if not errors:
        return None
    return float(np.nan_to_num(np.sqrt(np.mean(np.square(errors))), nan=np.inf) / USUAL_SCALE)


def judge_for(case: Case, features: Features, client: Client, noise: Callable[[], float]) -> Judge | None:
    """None for a worker's stand-in, which computes no logprobs. `noise` is asked only if it matters."""
    if features.as_worker:
        return None
    exact = exact_model(case)
    if exact is None or ("images" in features.fields and has_images(case.ops)):  # the oracle has no image encoder
        return UncachedJudge(case.build_model(), features, noise, client)
    return (_ByAdapter if features.applies_adapters else ExactJudge)(exact, features, noise)
