"""Explaining wrong logprobs: put other tokens in the request's memory, until the same logprobs come out."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvcheck.cases.outcome import Cause
from kvcheck.explain.diagnosis import TOO_MANY_TOKENS, has_room_for
from kvcheck.oracle.history import Entry
from kvcheck.oracle.reference import Reference, attention
from kvcheck.oracle.texts import Texts, entries, logprob_error
from kvcheck.protocols.client import Answer, common_length
from kvengine import Model
from kvengine.ext import AttentionSpec, HostArray, Window

_MOST_SECONDS = 5.0
_MOST_REWINDOWED = 32
"""Tokens. A wrong window shows soon after it is full, and each guess at one computes the whole text.

After a hit, lost keys can look the same, and are the likelier cause.
"""


class _Memory(NamedTuple):
    """The tokens that each kind of layer holds."""

    full: Sequence[Entry]
    window: Sequence[Entry]
    state: Sequence[Entry]
    is_foreign: bool = False
    """Whether any of them are another request's."""


class _Misled(Reference):
    def __init__(self, model: Model, memory: _Memory, tokens: Sequence[int]) -> None:
        super().__init__(model, memory.state, entries(tokens, len(memory.full)))
        self._memory = memory

    def attention(self, spec: AttentionSpec, q: HostArray, sinks: HostArray | None) -> HostArray:
        return attention(spec, q, [*(self._memory.window if spec.window else self._memory.full), *self.new], sinks)


class _Rewindowed(Reference):
    def __init__(self, model: Model, text: Sequence[int], window: Window, size: int) -> None:
        super().__init__(model, (), entries(text, 0))
        self._window, self._size = window, size

    def attention(self, spec: AttentionSpec, q: HostArray, sinks: HostArray | None) -> HostArray:
        if spec.window == self._window:
            spec = replace(spec, window=Window(self._size, self._window.chunked))
        return attention(spec, q, self.new, sinks)


def explain_token(
    model: Model, answers: Iterable[Answer], answer: Answer, index: int, i: int, within: float
) -> tuple[Cause, str, bool]:
    """Token `i` of completion `index` is the first wrong one. An explanation gives its logprobs `within` this error.

    The flag says whether it was answered from another request's tokens.
    """
    id, n_prompt = answer.query.id, len(answer.query.prompt)
    text = answer.text(index)[: n_prompt + i]
    held = {a.text(n): a.query.id for a in (*answers, answer) for n in range(a.query.n)}
    texts, ordered = Texts(model, with_records=True), sorted(held)
    if not has_room_for(model, sum(len(b) - common_length(a, b) for a, b in itertools.pairwise([(), *ordered]))):
        return Cause.UNEXPLAINED, TOO_MANY_TOKENS, False
    pasts = {tuple(node.entry for node in texts.path(each)): name for each, name in held.items()}
    own = [node.entry for node in texts.path(text)]
    likely = dict.fromkeys(n for n in (len(text) - 1 if i else None, answer.reused, len(text) - 1) if n is not None)
    deadline = time.monotonic() + _MOST_SECONDS
    for window in model.memory_spec.windows if len(text) <= _MOST_REWINDOWED and not answer.reused else ():
        for size in (size for size in range(1, len(text) + 1) if size != window.size and size <= 2 * window.size):
            logits = _Rewindowed(model, text, window, size).logits()[-1]
            if logprob_error(logits, *answer.completions[index][i]) <= within:
                return (
                    Cause.WRONG_WINDOW,
                    f"Request {id} was answered with a window of {size}, not {window.size}.",
                    False,
                )
    for n in (n for n in (*likely, *(n for n in reversed(range(len(text))) if n not in likely)) if n < len(text)):
        for cause, words, memory in _guesses(model, texts, id, own[:n], pasts, widely=n in likely):
            logits = _Misled(model, memory, text[n:]).logits()[-1]
            if logprob_error(logits, *answer.completions[index][i]) <= within:
                return cause, f"Request {id} was answered {words}.", memory.is_foreign
            if time.monotonic() > deadline:
                return Cause.UNEXPLAINED, f"No mix of tokens tried in {_MOST_SECONDS:g} s gives these logprobs.", False
    return Cause.UNEXPLAINED, "No mix of the requests' tokens gives these logprobs.", False


def _guesses(
    model: Model, texts: Texts, id: str, own: list[Entry], pasts: dict[tuple[Entry, ...], str], *, widely: bool
) -> Iterator[tuple[Cause, str, _Memory]]:
    """What may stand in for `own`. Other lengths than its own are tried only `widely`."""
    spec, n = model.memory_spec, len(own)
    seen = {tuple(entry.record.token for entry in own)}
    for k in sorted(range(max(map(len, pasts)) + 1), key=lambda k: abs(k - n)) if widely else [n]:
        for past, name in pasts.items():
            if k > len(past) or (tokens := tuple(entry.record.token for entry in past[:k])) in seen:
                continue
            seen.add(tokens)
            other, whose = past[:k], "its own" if name == id else f"request {name}'s"
            source = f"{whose} first {k} {'token' if k == 1 else 'tokens'}" if k else "no tokens"
            if n and k != n:
                source += f", in place of its first {n}"
            foreign = name != id and tokens != tuple(entry.record.token for entry in own[:k])
            yield Cause.WRONG_CONTENTS, f"from {source}", _Memory(other, other, other, foreign)
            if spec.states and spec.attention:
                yield Cause.WRONG_STATE, f"with the recurrent state of {source}", _Memory(own, own, other, foreign)
                yield (
                    Cause.WRONG_CONTENTS,
                    f"with attention layers that held {source}",
                    _Memory(other, other, own, foreign),
                )
            if spec.windows and k == n:
                yield Cause.WRONG_WINDOW, f"with window layers that held {source}", _Memory(own, other, own, foreign)
    if widely and own:
        text = [entry.record.token for entry in own]
        for token in texts.path(text)[-1].logits.argsort()[::-1][:8].tolist():
            longer = [node.entry for node in texts.path([*text, token])]
            words = f"with token {token} left after its first {n}, as a rejected draft would be"
            yield Cause.EXTRA_TOKEN, words, _Memory(longer, longer, longer)
    width = max((window.size for window in spec.windows), default=0)
    for k in range(max(n - width, 0) + 1, n + 1):
        lost = f"{k} tokens" if k > 1 else "token"
        yield Cause.MISSING_TOKEN, f"with window layers that had lost its first {lost}", _Memory(own, own[k:], own)
