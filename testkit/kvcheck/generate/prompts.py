"""Drawing requests. Their prompts form a growing tree: each is made from an earlier one, or starts a conversation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvcheck.cases.request_shortcuts import request_ids
from kvcheck.cases.requests import Abort, EraseSlot, Request, Reset, RestoreSlot, SaveSlot, ServingOp, Wait
from kvcheck.generate.choices import Choices
from kvcheck.models.protocol import AnyModel
from kvcheck.models.tokenizer import Message, chat_tokens
from kvcheck.protocols.serving import Features

Ops = Iterator[ServingOp]


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    after: str | None = None
    n_after: int = 0
    """How many tokens that request has when it ends."""
    drop: int = 0

    def __len__(self) -> int:
        return self.n_after - self.drop + len(self.tokens)

    def __add__(self, tokens: tuple[int, ...]) -> "Prompt":
        return replace(self, tokens=self.tokens + tokens)

    def cut(self, length: int) -> "Prompt":
        if length >= self.n_after - self.drop:
            return replace(self, tokens=self.tokens[: length - self.n_after + self.drop])
        return replace(self, tokens=(), drop=self.n_after - length)


class Traffic:
    """The moves of one case. Each case has its own sizes and habits, and only some of the moves, which then pile up."""

    def __init__(self, model: AnyModel, features: Features, setup: Choices) -> None:
        self._features = features
        self._edges = [*features.edges, *(window.size for window in model.memory_spec.windows), 4]
        scales = (12, 6, 20, 40, 110, *(edge * 3 // 2 for edge in features.edges if edge >= 32))
        self._scale = min(setup.pick(scales), features.capacity * 3 // 4)
        self._n_vocab = min(setup.pick((128, 128, 128, 128, 3)), model.n_vocab)  # ASCII, or so few that runs recur
        self._overlap = setup.pick((0, 0, 1, 3))
        self._fields = [name for name in features.fields if setup.one_in(2)]
        usual: list[Callable[[], Ops]] = (
            [self._ask] * 5 + [self._chat] + [self._messages] * (5 if features.chats else 0)
        )
        special = [self._crowd, self._interrupt, self._fill, *(getattr(self, f"_{name}") for name in features.actions)]
        if "n" in features.fields and features.n_slots > 1:
            special.append(self._fork)
        usual += [self._burst] * (setup.pick((12, 12, 3, 0)) if features.as_worker else 0)  # a request is cheap there
        self._moves = usual + [move for move in special if setup.one_in(2)]
        self._images = self._image_places(setup) if "images" in self._fields else []
        self._ids = request_ids()
        self._sent: list[tuple[Request, Prompt]] = []
        self._saved: dict[int, tuple[Request, Prompt]] = {}
        self._chats: list[list[Message]] = [[]]
        self._open = False
        self._choices = setup

    def move(self, choices: Choices) -> Ops:
        self._choices = choices
        for op in choices.pick(self._moves)():
            if op != Wait() or self._open:
                self._open = op != Wait() and (self._open or isinstance(op, Request))
                yield op

    def _ask(self) -> Ops:
        yield self._request(self._prompt())
        if self._choices.below(4) >= self._overlap:
            yield Wait()
        elif self._choices.one_in(2):
            yield Wait(1 + self._choices.below(4))

    def _chat(self) -> Ops:
        """The next turn of a conversation."""
        yield self._request(self._next_turn())
        yield Wait()

    def _messages(self) -> Ops:
        """A chat for the template. It has some of an earlier one's messages, and then a new question."""
        choices = self._choices
        earlier = choices.pick(self._chats)
        chat = earlier[: len(earlier) - choices.below(len(earlier) + 1)]
        last_role = chat[-1][0] if chat else None
        if last_role == "user" or (last_role is None and choices.one_in(2)):
            chat.append(self._message("assistant" if chat else "system"))
        chat.append(self._message("user"))
        self._chats.append(chat)
        yield self._request(Prompt(chat_tokens(chat)))
        if choices.below(4) >= self._overlap:
            yield Wait()

    def _message(self, role: str) -> Message:
        """Of letters, since a template may trim spaces."""
        letters = self._choices.tokens(1 + self._choices.below(max(self._scale // 3, 2)), 26)
        return role, [ord("a") + letter for letter in letters]

    def _fork(self) -> Ops:
        """Several completions, which may end before their copies are made; and then another conversation."""
        for _ in range(1 + self._choices.below(2)):
            earlier = self._next_turn()
            yield self._request(self._fresh(self._scale), n=2, max_tokens=self._choices.pick((1, 1, 1, 3)))
            yield Wait()
            yield self._request(earlier, n=1)
            yield Wait()

    def _crowd(self) -> Ops:
        """Requests that grow side by side, until they may not fit together."""
        yield from self._growing()
        yield Wait()

    def _burst(self) -> Ops:
        """More requests than can run together. The next move may meet the last of them."""
        for _ in range(self._choices.pick((4, 8, 12, 17))):
            prompt = self._prompt()
            yield self._request(self._fresh(self._scale) if prompt.after and self._open else prompt)
        yield Wait(1 + self._choices.below(8)) if self._choices.one_in(2) else Wait()

    def _interrupt(self) -> Ops:
        """An abort in the queue, during a prefill, among tokens, or after a preemption."""
        yield from (requests := self._growing())
        victim = self._choices.pick(requests)
        if self._choices.one_in(2):
            yield Abort(victim.id, self._choices.below(victim.max_tokens))
        else:
            yield Wait(1 + self._choices.below(victim.max_tokens))
            yield Abort(victim.id)
        yield Wait()
        if self._choices.one_in(2):  # the user stops an answer, and replies to as much as there is
            n_after = len(next(prompt for request, prompt in self._sent if request is victim)) + victim.max_tokens
            yield self._request(Prompt(self._tokens(1 + self._choices.below(3)), victim.id, n_after))
            yield Wait()

    def _fill(self) -> Ops:
        """A request that ends at the server's capacity, or beyond it."""
        prompt, length = self._prompt(), self._features.capacity - 1 - self._choices.below(4)
        prompt = (prompt + self._tokens(max(length - len(prompt), 0))).cut(max(length, 1))
        yield replace(self._request(prompt), max_tokens=1 + self._choices.below(6))
        yield Wait()

    def _save_slot(self) -> Ops:
        slot, file = self._slot(), self._choices.below(2)
        yield self._request(self._prompt() if self._choices.one_in(2) else self._fresh(self._scale), slot=slot)
        yield Wait()
        yield SaveSlot(slot, file)
        self._saved[file] = self._sent[-1]

    def _restore_slot(self) -> Ops:
        """Come back to a conversation that was put aside, in a slot that has served another since."""
        if not self._saved:
            yield from self._save_slot()
        slot, file = self._slot(), self._choices.pick(list(self._saved))
        request, prompt = self._saved[file]
        yield self._request(self._prompt() if self._choices.one_in(3) else self._fresh(len(prompt)), slot=slot)
        yield Wait()
        yield RestoreSlot(slot, file)
        rewound = prompt.cut(max(len(prompt) - self._choices.below(4), 1)) + self._tokens(1)
        yield self._request(rewound if self._choices.one_in(2) else self._relative(request, prompt), slot=slot)
        yield Wait()

    def _erase_slot(self) -> Ops:
        yield EraseSlot(self._slot())

    def _reset(self) -> Ops:
        yield Reset()

    def _growing(self) -> list[Request]:
        prompts = [self._prompt() for _ in range(2 + self._choices.below(2))]
        return [self._request(prompt, max_tokens=4 + self._choices.below(10)) for prompt in prompts]

    def _request(self, prompt: Prompt, **given: Any) -> Request:
        choices, capacity = self._choices, self._features.capacity
        extras: dict[str, Any] = {
            "n": 1 + choices.below(min(self._features.n_slots, 3)),
            "seed": choices.below(100),
            "salt": choices.pick(("x", "y")),
            "slot": self._slot(),
            "cache": not choices.one_in(3),
        }
        later: dict[str, Callable[[], Any]] = {  # drawn only where they are taken
            "adapter": lambda: choices.pick(("p", "p", "q", "r")),
            "priority": lambda: 1 + choices.below(3),
            "images": self._some_images,
        }
        fields = {name: extras[name] if name in extras else later[name]() for name in self._fields if choices.one_in(2)}
        fields |= {"max_tokens": choices.pick((1, 1, 2, 3, 4, 7)), **given}
        prompt = prompt.cut(max(min(len(prompt), capacity - 1), 1))
        fields["max_tokens"] = max(min(fields["max_tokens"], capacity - len(prompt)), 1)
        request = Request(next(self._ids), prompt.tokens, after=prompt.after, drop=prompt.drop, **fields)
        self._sent.append((request, prompt))
        return request

    def _some_images(self) -> tuple[tuple[int, ...], ...]:
        return tuple((*place, self._choices.pick((0, 0, 1))) for place in self._images if not self._choices.one_in(4))

    def _image_places(self, setup: Choices) -> list[tuple[int, int]]:
        """The start and length of each. Requests differ in which of them they have, and in the pictures."""
        places, end, most = [], 0, self._features.image_size
        for _ in range(1 + setup.below(3)):
            start, length = end + setup.pick((0, 1, 2, 3, 4, 7, 8)), setup.pick((most, 1, 1 + setup.below(most)))
            places.append((start, length := max(length, self._features.least_image_size)))
            end = start + length
        return places

    def _prompt(self) -> Prompt:
        if not self._sent or self._choices.one_in(4):
            return self._fresh(self._scale)
        return self._relative(*self._choices.pick(self._sent[-3:] if self._choices.one_in(2) else self._sent))

    def _fresh(self, most: int) -> Prompt:
        return Prompt(self._tokens(max(self._place(most), 1)))

    def _next_turn(self) -> Prompt:
        if not self._sent:
            return self._prompt()
        request, prompt = self._choices.pick(self._sent)
        return Prompt(self._tokens(1 + self._choices.below(5)), request.id, len(prompt) + request.max_tokens)

    def _relative(self, request: Request, prompt: Prompt) -> Prompt:
        """The same prompt or its continuation: whole or cut, and with a gap, new tokens or neither."""
        choices = self._choices
        if choices.one_in(3):
            prompt = Prompt((), request.id, len(prompt) + request.max_tokens)
        place = max(self._place(len(prompt)), 1)
        new = self._tokens(choices.pick((1, 0, 0, 1, 2, 5, self._place(self._scale // 2))))
        match choices.below(5):
            case 0 | 1:
                return prompt + new
            case 2 | 3:
                return prompt.cut(place) + new
        n_rest = max(len(prompt) - place - choices.pick((1, 2, 4)), 0)
        return prompt.cut(place) + new[:2] + prompt.tokens[max(len(prompt.tokens) - n_rest, 0) :]

    def _place(self, length: int) -> int:
        """From 0 to `length`: anywhere, next to an edge, or next to where an edge is seen from the end."""
        choices = self._choices
        edge, near = choices.pick(self._edges), choices.pick((0, -1, 1))
        places = (
            choices.below(length + 1),
            edge * choices.below(length // edge + 1) + near,
            length - edge + near,
            length - choices.below(4),
        )
        place = choices.pick(places)
        return place if 0 < place <= length else places[0]

    def _slot(self) -> int:
        return self._choices.below(self._features.n_slots)

    def _tokens(self, n: int) -> tuple[int, ...]:
        return self._choices.tokens(n, self._n_vocab)
