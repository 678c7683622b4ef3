"""Sending requests to a server, and gathering what comes back. Reproducers quote this, so it needs only Python."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

N_TOP = 5
"""How many of the likeliest tokens' logprobs to ask for."""
PATIENCE = ContextVar("PATIENCE", default=60.0)
"""Seconds for which a server may be silent, or say that it is busy. `--timeout` sets it."""
READS = "reads"
"""In a worker's `counts`: how many slots it has compared with what they should hold."""


@dataclass(frozen=True)
class Query:
    """A request as it is sent. Each completion must have `max_tokens` tokens, whatever they are."""

    id: str
    prompt: tuple[int, ...]
    max_tokens: int = 1
    n: int = 1
    seed: int | None = None
    """Sample with this seed. None takes the likeliest token."""
    salt: str | None = None
    slot: int | None = None
    cache: bool = True
    adapter: str | None = None
    priority: int = 0
    images: tuple[tuple[int, int, int], ...] = ()
    """For each: where in the prompt it starts, how many tokens it takes, and which picture it is."""
    novel: int = 0
    """How many of the prompt's first tokens were drawn just now, so that no server has seen them."""

    @property
    def length(self) -> int:
        """Of the prompt and one whole completion."""
        return len(self.prompt) + self.max_tokens


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[float, ...] = ()
    """The highest logprobs at its position, highest first."""


@dataclass(frozen=True)
class Update:
    """News of a request."""

    id: str
    tokens: Sequence[Token] = ()
    index: int = 0
    """Which of its completions the tokens continue."""
    reused: int | None = None
    """How many of the prompt's tokens came from the cache, if the server says."""
    ended: bool = False
    """Whether that completion has ended."""
    refusal: str | None = None
    """Why the server gave up the whole request."""
    stopped: bool = False
    """Whether the model chose its stop token, on a server that cannot be told to go on."""
    postponed: bool = False
    """Whether the server was busy, and the request has been sent again."""
    computed: int | None = None
    """How many of the prompt's tokens were computed, if the server says, and has not had to preempt the request."""


class Server(Protocol):
    """A running server. It also has a method for each action that its features declare."""

    def send(self, query: Query) -> None:
        """Without waiting for an answer."""

    def step(self) -> Iterable[Update]:
        """Run one step of the scheduler; or, if that runs by itself, wait for the next update."""

    def abort(self, id: str) -> None: ...

    def counts(self) -> Mapping[str, int]:
        """How many of each of the events that its features declare it has had."""

    def close(self) -> None: ...


class Declined(Exception):
    """The server would not save, restore or erase a slot, and said so."""


class Denied(Exception):
    """The deployment does not let us in: the key is wrong, or it stays busy. That says nothing of its engine."""


class Stuck(Exception):
    """The server has open requests, and no longer answers them."""


class Died(Exception):
    """The server is gone."""

    def __init__(self, how: str = "the server is gone", log: str = "") -> None:
        super().__init__(how, log)
        self.how, self.log = how, log


class Breach(Exception):
    """The scheduler gave its worker a wrong order. The first argument is the same for every breach of one sort."""

    def __init__(self, what: str, detail: str = "", request: str | None = None, *, leaks: bool = False) -> None:
        super().__init__(f"{what}. {detail}".strip())
        self.what, self.detail, self.request, self.leaks = what, detail, request, leaks


@dataclass(eq=False)
class Answer:
    query: Query
    completions: list[list[Token]]
    n_open: int
    reused: int | None = None
    computed: int | None = None
    refusal: str | None = None
    aborted: bool = False
    stopped: bool = False
    outlasted: bool = False
    """Whether it was open at some action of the server's."""
    alongside: list["Answer"] = field(default_factory=list)
    """The requests that were open at some time when it was."""

    def text(self, index: int = 0) -> tuple[int, ...]:
        """The prompt and one completion."""
        return (*self.query.prompt, *(token.id for token in self.completions[index]))


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Client:
    def __init__(self, server: Server, on_news: Callable[[], None] = lambda: None) -> None:
        self.server, self._on_news = server, on_news
        self.answers: dict[str, Answer] = {}

    def request(
        self, id: str, prompt: Sequence[int] = (), *, after: str | None = None, drop: int = 0, **more: Any
    ) -> None:
        """With `after`, wait for that request, and continue its prompt and completion, less `drop` tokens."""
        if after is not None:
            earlier = self.answers[after]
            self._step_until(lambda: not earlier.n_open)
            prompt = (*earlier.text()[: max(len(earlier.text()) - drop, 1)], *prompt)
        prompt = (*(1 + secrets.randbelow(126) for _ in range(more.get("novel", 0))), *prompt)
        images = tuple(image for image in more.pop("images", ()) if image[0] + image[1] <= len(prompt))
        query = Query(id, tuple(prompt), images=images, **more)
        answer = Answer(query, [[] for _ in range(query.n)], query.n, alongside=self._open())
        for other in answer.alongside:
            other.alongside.append(answer)
        self.answers[id] = answer
        self.server.send(query)

    def wait(self, steps: int | None = None) -> None:
        """Until every request has ended, or for that many steps."""
        left = iter(range(steps or 0))
        self._step_until(lambda: not self._open() or (steps is not None and next(left, None) is None))

    def abort(self, id: str, after_tokens: int = 0) -> None:
        answer = self.answers[id]
        self._step_until(lambda: not answer.n_open or len(answer.completions[0]) >= after_tokens)
        if answer.n_open:
            answer.n_open, answer.aborted = 0, True
            self.server.abort(id)

    def _open(self) -> list[Answer]:
        return [answer for answer in self.answers.values() if answer.n_open]

    def _step_until(self, done: Callable[[], bool]) -> None:
        # Enough to compute every open request twice over, a token a step.
        patience = 20 + 2 * sum(answer.query.n * answer.query.length for answer in self._open())
        n_silent = 0
        while not done():
            updates = [update for update in self.server.step() if self.answers[update.id].n_open]
            for update in updates:
                self._take(update)
            n_silent += 1
            if any(update.tokens or update.ended or update.postponed for update in updates):
                n_silent = 0
                self._on_news()
            if n_silent > patience:
                raise Stuck(f"nothing was answered in {patience} steps")

    def _take(self, update: Update) -> None:
        answer = self.answers[update.id]
        answer.completions[update.index] += update.tokens
        if update.reused is not None:
            answer.reused = max(answer.reused or 0, update.reused)
        if update.computed is not None:
            answer.computed = update.computed
        answer.refusal = answer.refusal or update.refusal
        answer.stopped |= update.stopped
        overran = len(answer.completions[update.index]) > answer.query.max_tokens
        answer.n_open = 0 if answer.refusal or overran else max(answer.n_open - update.ended, 0)
