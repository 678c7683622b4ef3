"""The forms of request that a server's short cases are made of. Each goes on from where the last one ended."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from kvcheck.cases.request_shortcuts import request_ids
from kvcheck.cases.requests import Abort, EraseSlot, Request, Reset, RestoreSlot, SaveSlot, ServingOp, Wait
from kvcheck.generate.prompts import Prompt
from kvcheck.models.tokenizer import chat_tokens
from kvcheck.protocols.serving import Features

_ASCII = 127
_ROOM_FOR_A_LONG_CHAT = 96


class Conversation:
    """Requests, as they are written down."""

    def __init__(self, features: Features, n_vocab: int, first: int = 0) -> None:
        """With another `first`, it has other tokens."""
        self.features = features
        self.ops: list[ServingOp] = []
        self.prompt = self.answered = Prompt(())
        """The latest request's prompt, and that with its answer."""
        self._ids, self._counter, self._n_vocab = request_ids(), itertools.count(first), min(n_vocab, _ASCII)

    def new(self, n: int) -> tuple[int, ...]:
        """Tokens. No two runs of them begin alike."""
        first = next(self._counter)
        return tuple(1 + (first + i * (37 + first // self._n_vocab)) % (self._n_vocab - 1) for i in range(n))

    def ask(self, prompt: Prompt, max_tokens: int = 2, **fields: Any) -> None:
        self.send(prompt, max_tokens, **fields)
        self.ops.append(Wait())

    def send(self, prompt: Prompt, max_tokens: int = 2, **fields: Any) -> str:
        """Without waiting."""
        prompt = prompt.cut(max(min(len(prompt), self.features.capacity - max_tokens), 1))
        id = next(self._ids)
        self.ops.append(Request(id, prompt.tokens, max_tokens, prompt.after, prompt.drop, **fields))
        self.prompt, self.answered = prompt, Prompt((), id, len(prompt) + max_tokens)
        return id

    def come_back_after(self, between: Callable[[], object], **fields: Any) -> None:
        answered = self.answered
        between()
        self.ask(answered + self.new(1), **fields)

    def other(self, length: int | None = None) -> Prompt:
        """A new conversation's, as long as this one."""
        return Prompt(self.new(max(length or len(self.prompt), 1)))


def _twins(talk: Conversation) -> None:
    prompt = talk.prompt
    talk.send(prompt + talk.new(2), 3)
    talk.ask(prompt + talk.new(1))


def _stop_and_reply(talk: Conversation) -> None:
    talk.ops += [Abort(talk.send(talk.prompt + talk.new(1), 6), 2), Wait()]
    talk.ask(talk.answered + talk.new(1))


def _put_aside(talk: Conversation) -> None:
    talk.ask(talk.prompt, slot=0)
    prompt = talk.prompt
    talk.ops.append(SaveSlot(0, 0))
    talk.ask(talk.other(), slot=0)
    talk.ops.append(RestoreSlot(0, 0))
    talk.ask(prompt.cut(max(len(prompt) - 2, 1)) + talk.new(1), slot=0)


def _rewind_after_another(talk: Conversation) -> None:
    prompt = talk.prompt
    talk.ask(talk.other())
    talk.ask(prompt.cut(max(2 * len(prompt) // 3, 1)) + talk.new(1))


def _three_times(talk: Conversation, prompt: Prompt) -> None:
    for _ in range(3):
        talk.ask(prompt, 1)


def _continue(talk: Conversation, **fields: Any) -> None:
    """Of a text that is in the cache just as it is."""
    talk.ask(talk.other())
    talk.ask(talk.answered, **fields)


def _after_one_token(talk: Conversation) -> None:
    talk.ask(talk.other(len(talk.prompt) + 4), 1)
    talk.ask(talk.answered + talk.new(1))


def _join_late(talk: Conversation) -> None:
    talk.send(talk.prompt, 8)
    talk.ops.append(Wait(2))
    talk.ask(talk.other(1))


def _abort_one_of_two(talk: Conversation) -> None:
    first = talk.send(talk.other(), 8)
    talk.send(talk.other(), 8)
    talk.ops += [Abort(first, 4), Wait()]


def _fork_beside_another(talk: Conversation) -> None:
    capacity = talk.features.capacity
    talk.ask(talk.other(2 * capacity // 3), 1, slot=0)
    talk.ask(talk.other(3 * capacity // 7), n=2, slot=1)


def _abort_at_once(talk: Conversation) -> None:
    talk.ops += [Abort(talk.send(talk.other())), Wait()]
    talk.ask(talk.prompt)


def _start_over(talk: Conversation) -> None:
    first = talk.prompt
    for _ in range(3):
        talk.ask(talk.answered + talk.new(9), 3)
    talk.ask(first)


def _under_each_adapter(talk: Conversation) -> None:
    """The second has another scale. The last comes back after another prompt."""
    prompt = talk.prompt
    for adapter in ("p", "r", "q"):
        talk.ask(prompt + talk.new(1), adapter=adapter)
    talk.ask(talk.other(), adapter="q")
    talk.ask(prompt + talk.new(1))


def _with_each_picture(talk: Conversation) -> None:
    prompt, size = talk.prompt + talk.new(9), talk.features.image_size or 1
    for picture in (0, 0, 1):
        talk.ask(prompt, images=((1, size, picture),))


def _chat(talk: Conversation) -> None:
    """Two turns, and then the second with another question."""
    if talk.features.chats:
        system, n = (20, 5) if talk.features.capacity >= _ROOM_FOR_A_LONG_CHAT else (3, 2)
        first = [("system", talk.new(system)), ("user", talk.new(n))]
        for more in ([], [("assistant", talk.new(n)), ("user", talk.new(n))]):
            talk.ask(Prompt(chat_tokens([*first, *more])))
        talk.ask(Prompt(chat_tokens([*first, more[0], ("user", talk.new(n + 1))])))


def _turn_over(talk: Conversation, *then: ServingOp) -> None:
    for _ in range(2):
        talk.ask(talk.other(talk.features.capacity), 1)
    talk.ops += then


Form = Callable[[Conversation], None]

MAIN_FORMS: Mapping[str, Form] = {
    "the same prompt": lambda talk: talk.ask(talk.prompt, 1),
    "a longer prompt": lambda talk: talk.ask(talk.prompt + talk.new(2)),
    "a prefix": lambda talk: talk.ask(talk.prompt.cut(max(len(talk.prompt) - 1, 1))),
    "an edit": lambda talk: talk.ask(talk.prompt.cut(max(len(talk.prompt) // 2, 1)) + talk.new(3)),
    "the next turn": lambda talk: talk.ask(talk.answered + talk.new(2)),
    "two at once": _twins,
    "a reply to an aborted answer": _stop_and_reply,
    "a return after another": lambda talk: talk.come_back_after(lambda: talk.ask(talk.other(), 1)),
    "a return after a fork": lambda talk: talk.come_back_after(lambda: talk.ask(talk.other(), 1, n=2)),
    "a restored slot": _put_aside,
    "a return after a reset": lambda talk: talk.come_back_after(lambda: talk.ops.append(Reset())),
}
"""These are tried in every ordered pair, too."""

VARIANTS: Mapping[str, Form] = {
    "a continuation": _continue,
    "a continuation with a seed": lambda talk: _continue(talk, seed=1),
    "a turn after an answer of one token": _after_one_token,
    "a salt": lambda talk: talk.ask(talk.prompt, salt="x"),
    "no cache": lambda talk: talk.ask(talk.prompt, cache=False),
    "an adapter": _under_each_adapter,
    "an image": _with_each_picture,
    "a chat": _chat,
    "a gap": lambda talk: talk.ask(Prompt(talk.prompt.tokens[1:]) + talk.new(1)),
    "a long answer": lambda talk: talk.ask(talk.other(2), 9),
    "several completions": lambda talk: talk.ask(talk.prompt, 9, n=min(talk.features.n_slots, 3)),
    "a rewind after another": _rewind_after_another,
    "one token, thrice": lambda talk: _three_times(talk, talk.other(1)),
    "a latecomer": _join_late,
    "an abort beside another": _abort_one_of_two,
    "an erased slot": lambda talk: talk.come_back_after(lambda: talk.ops.append(EraseSlot(0)), slot=0),
    "an answer up to the end": lambda talk: talk.ask(talk.other(talk.features.capacity), 4),
    "a fork beside another": _fork_beside_another,
    "the first turn again": _start_over,
}
WITH_TIERS: Mapping[str, Form] = {
    "a return after a turnover": lambda talk: talk.come_back_after(lambda: _turn_over(talk)),
    "a return after a turnover and a reset": lambda talk: talk.come_back_after(lambda: _turn_over(talk, Reset())),
    "an abort before any step": _abort_at_once,
    "a chat whose turns are evicted": _chat,
}
FORMS = {**MAIN_FORMS, **VARIANTS, **WITH_TIERS}
