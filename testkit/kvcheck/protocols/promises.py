"""What a server promises to reuse: lower bounds that follow from the requests so far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvcheck.cases.requests import Action, Reset
from kvcheck.protocols.client import Answer, Query, common_length

Event = Answer | Action
"""A request, or an action that the server has carried out."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """An earlier request, from which a later one might take tokens.

    Each ran alone and to its end, with one completion, the same salt and adapter, and no image. No reset came between.
    """

    query: Query
    """The later one."""
    earlier: Answer
    before: Sequence[Event]
    """All that came before the earlier one."""
    since: Sequence[Event]
    """All that came between the two."""

    @cached_property
    def n_computed(self) -> int:
        """The earlier one's tokens, but for its last, which was only sampled."""
        return len(self.earlier.text()) - 1

    @cached_property
    def n_shared(self) -> int:
        """Those of them that the prompt begins with. Its own last token must be computed, for its logits."""
        return common_length(self.earlier.text()[:-1], self.query.prompt[:-1])

    @property
    def n_prompt(self) -> int:
        """Of the earlier one."""
        return len(self.earlier.query.prompt)

    @property
    def goes_on(self) -> bool:
        """Whether the prompt has all that was computed, so that nothing needs to be rewound."""
        return self.n_shared == self.n_computed

    @property
    def has_the_prompt(self) -> bool:
        """Whether the prompt repeats or extends the earlier prompt."""
        return self.query.prompt[: self.n_prompt] == self.earlier.query.prompt

    @property
    def requests_since(self) -> list[Answer]:
        return [each for each in self.since if isinstance(each, Answer)]

    @property
    def all_requests(self) -> list[Answer]:
        """Up to the later one, and without it."""
        return [each for each in (*self.before, self.earlier, *self.since) if isinstance(each, Answer)]


@dataclass(frozen=True)
class Promise:
    text: str
    """What the server does, as the end of a sentence: "it goes on from the previous request"."""
    n_tokens: Callable[[Source], int]
    """How many of a source's tokens are sure to be reused. It is 0 wherever they may have been evicted."""


def is_plain(answer: Answer) -> bool:
    """Whether it ran alone and to its end, with one completion, so that it does the same every time."""
    query = answer.query
    is_whole = len(answer.completions[0]) == query.max_tokens and not answer.aborted
    return is_whole and not answer.alongside and not answer.outlasted and query.n == 1


def most_left_by(answer: Answer, query: Query) -> int:
    """The longest prefix of a prompt that the server may have computed for an answer. It may be ahead of its news."""
    lengths, prompt = [], _with_pictures(query.prompt, query)
    for text in map(answer.text, range(answer.query.n)):
        common = common_length(_with_pictures(text, answer.query), prompt)
        lengths.append(answer.query.length if common == len(text) else common)
    return max(lengths)


def _with_pictures(text: tuple[int, ...], query: Query) -> list[int]:
    """With negative numbers for what an image stands in for. All images may begin with the same mark."""
    seen = list(text)
    for start, length, picture in query.images:
        seen[start : start + length] = [-1] + [-2 - picture] * (length - 1)
    return seen


def sources(query: Query, past: Sequence[Event]) -> Iterator[Source]:
    """The latest first."""
    for i, earlier in reversed([*enumerate(past)] if query.cache and not query.images else ()):
        if isinstance(earlier, Reset):
            return
        if isinstance(earlier, Answer) and is_plain(earlier) and _key(earlier.query) == _key(query):
            yield Source(query=query, earlier=earlier, before=past[:i], since=past[i + 1 :])


def _key(query: Query) -> tuple[object, ...]:
    return query.salt, query.adapter, query.cache, query.images


def ideal(query: Query, past: Sequence[Event]) -> Source | None:
    """The one that a perfect cache would take."""
    return max(sources(query, past), key=lambda source: source.n_shared, default=None)
