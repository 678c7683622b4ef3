"""Conversations as applications have them, one request at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.generate.prompts import Prompt
from kvcheck.generate.serving_forms import Conversation
from kvcheck.protocols.serving import FarReaching, ServingTarget
from kvcheck.protocols.serving_setup import options_of


class Sizes(NamedTuple):
    """In tokens."""

    system: int
    question: int
    answer: int
    n_turns: int = 4

    @property
    def longest(self) -> int:
        """No text of any conversation is longer."""
        return self.system + (self.n_turns + 1) * (2 * self.question + self.answer)

    def within(self, capacity: int) -> "Sizes":
        scale = min(capacity / (self.longest + 4 * self.n_turns), 1)
        system, question, answer = (max(int(scale * size), 1) for size in self[:3])
        return Sizes(system, question, answer, self.n_turns)


def _begin(talk: Conversation, sizes: Sizes) -> None:
    talk.ask(Prompt(talk.new(sizes.system) + talk.new(sizes.question)), sizes.answer)


def _growing(talk: Conversation, sizes: Sizes) -> None:
    _begin(talk, sizes)
    for _ in range(sizes.n_turns - 1):
        talk.ask(talk.answered + talk.new(sizes.question), sizes.answer)


def _regenerated(talk: Conversation, sizes: Sizes) -> None:
    _begin(talk, sizes)
    for _ in range(sizes.n_turns // 2):
        talk.ask(talk.answered + talk.new(sizes.question), sizes.answer)
        talk.ask(talk.prompt, sizes.answer)


def _edited(talk: Conversation, sizes: Sizes) -> None:
    _begin(talk, sizes)
    for _ in range(sizes.n_turns // 2):
        history = talk.answered
        talk.ask(history + talk.new(sizes.question), sizes.answer)
        talk.ask(history + talk.new(sizes.question), sizes.answer)


def _without_reasoning(talk: Conversation, sizes: Sizes) -> None:
    """The history has only the end of each answer, so it parts from the cache right after the last prompt."""
    _begin(talk, sizes)
    for _ in range(sizes.n_turns - 1):
        talk.ask(talk.prompt + talk.new(1 + sizes.answer // 4) + talk.new(sizes.question), sizes.answer)


def _in_turn(talk: Conversation, sizes: Sizes, chats: list[Prompt]) -> None:
    for i in [*range(len(chats))] * max(sizes.n_turns - 1, 2):
        talk.ask(chats[i] + talk.new(sizes.question), sizes.answer)
        chats[i] = talk.answered


def _two_chats(talk: Conversation, sizes: Sizes) -> None:
    _in_turn(talk, sizes, [Prompt(talk.new(sizes.system)) for _ in range(2)])


def _one_system_prompt(talk: Conversation, sizes: Sizes) -> None:
    _in_turn(talk, sizes, [Prompt(talk.new(sizes.system))] * 2)


def _questions(talk: Conversation, sizes: Sizes) -> None:
    system = Prompt(talk.new(sizes.system))
    for _ in range(sizes.n_turns):
        talk.ask(system + talk.new(sizes.n_turns * sizes.question), sizes.answer)


def _tool_loop(talk: Conversation, sizes: Sizes) -> None:
    """Short calls and long results. In between, the application asks for a title."""
    _begin(talk, sizes)
    for turn in range(sizes.n_turns):
        history = talk.answered
        if turn == 1:
            talk.ask(Prompt(talk.new(sizes.question)), 1)
        talk.ask(history + talk.new(2 * sizes.question), 1 + sizes.answer // 2)


CONVERSATIONS: Mapping[str, Callable[[Conversation, Sizes], None]] = {
    "a chat that grows": _growing,
    "an answer is regenerated": _regenerated,
    "the last turn is edited": _edited,
    "reasoning is dropped from the history": _without_reasoning,
    "two chats in turn": _two_chats,
    "two chats with one system prompt": _one_system_prompt,
    "one system prompt, long questions": _questions,
    "an agent's tool loop": _tool_loop,
}


def with_room(target: ServingTarget, case: Case, n_tokens: int, fixed: Mapping[str, object]) -> Case:
    """With as few other options as it takes for a request of so many tokens, or as many as the server allows."""
    model = case.build_model()

    def capacity(each: Case) -> int:
        return target.features(model, options_of(target, each)).capacity

    menu = target.options(model)
    far = target.far_options(model, n_tokens, 3) if isinstance(target, FarReaching) else menu
    for name in [name for name in far if name in menu and name not in fixed]:
        for value in sorted({value for value in far[name] if type(value) is int}):
            larger = replace(case, context=ServerOptions(**case.context.changed() | {name: value}))
            if capacity(case) < min(n_tokens, capacity(larger)):
                case = larger
    return case
