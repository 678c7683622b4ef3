"""A decode returns the rows that it was asked for, and a request ends with all its tokens."""

from typing import Any, ClassVar

import numpy as np

from kvcheck.cases.decode import Decode
from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Call, Check, Failed, Reply
from kvengine.ext import HostArray

_STOPPED = "the server ended the answer at a stop token"

WRONG_SHAPE = Kind(
    "wrong shape",
    effect="returns too much or too little",
    expected="As many rows of logits, or as many tokens, as were asked for.",
    assertion="answer = client.answers[{failure.request!r}]\n"
    "assert all(len(tokens) == answer.query.max_tokens for tokens in answer.completions), answer.completions",
)


class Shape(Check):
    name = "shape"
    lapses: ClassVar = {_STOPPED: 1}

    def on_call(self, call: Call) -> None:
        op, result = call.op, call.result
        if not isinstance(op, Decode) or call.refusal is not None:
            return
        self.count()
        n_rows = sum(op.wants_logits(*place) for place in op.order())
        shape = (n_rows, call.before.model.n_vocab)
        try:
            rows = as_floats(result)
        except (TypeError, ValueError, RuntimeError) as error:
            message = f"decode returned a {type(result).__name__}, and should return an array of the shape {shape}"
            raise Failed(WRONG_SHAPE, message, str(error)) from None
        if rows.shape != shape and (n_rows or rows.size):
            raise Failed(WRONG_SHAPE, f"the logits have the shape {np.shape(result)}, and should have {shape}")

    def on_reply(self, reply: Reply) -> None:
        answer, query = reply.answer, reply.answer.query
        may_be_short = answer.aborted or answer.refusal or not reply.fits
        if answer.stopped and not may_be_short and min(map(len, answer.completions)) < query.max_tokens:
            self.count(obstacle=_STOPPED)
            return
        self.count(obstacle="the request was aborted or refused, or does not fit" if may_be_short else "")
        for tokens in answer.completions:
            if len(tokens) > query.max_tokens or (len(tokens) < query.max_tokens and not may_be_short):
                message = f"request {query.id} asked for {query.max_tokens} tokens, and got {len(tokens)}"
                raise Failed(WRONG_SHAPE, message, request=query.id)


def as_floats(result: Any) -> HostArray:
    """A copy of what a decode returned."""
    return np.empty(0) if result is None else np.asarray(result).astype(np.float64, casting="same_kind")
