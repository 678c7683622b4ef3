"""The few serving cases of a run that go far in one direction. As at the memory level, they come at fixed turns."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvcheck.cases.requests import Abort, SaveSlot, Wait
from kvcheck.generate.prompts import Ops, Prompt, Traffic

_SPARE = 64
"""Tokens of room for the moves that follow an opening."""


class Openings(Traffic):
    """Each of these methods takes an idle server as far as the size."""

    def document(self, size: int) -> Ops:
        """A long prompt, and then questions about it, parts of it and edits to it."""
        saves = "save_slot" in self._features.actions
        yield self._request(Prompt(self._tokens(size)), **{"slot": 0} if saves else {})
        yield Wait()
        first = self._sent[-1]
        if saves:
            yield SaveSlot(0, 0)
            self._saved[0] = first
        yield self._request(first[1] + self._tokens(2))
        yield Wait()
        for _ in range(5 if size < 1000 else 2):
            yield self._request(self._relative(*first))
            yield Wait()
        yield from self._restore_slot() if saves else ()

    def generation(self, size: int) -> Ops:
        """A long answer, and the next turn."""
        yield self._request(self._fresh(8), max_tokens=size, n=1)
        yield Wait()
        yield from self._chat()

    def throng(self, size: int) -> Ops:
        """Many users at once, with one system prompt. One of them gives up."""
        system = Prompt(self._tokens(self._choices.pick((3, 16, 17))))
        yield self._request(system, max_tokens=1, n=1)
        yield Wait()
        requests = [self._request(system + self._tokens(1 + i % 3), max_tokens=2 + i % 3, n=1) for i in range(size)]
        yield from requests
        yield Abort(self._choices.pick(requests).id, 1)
        yield Wait()

    def turnover(self, size: int) -> Ops:
        """More conversations than a cache holds, and then back to the first, the last and one between."""
        for i in range(size):
            yield self._request(Prompt(self._tokens(5 + i % 14)), max_tokens=1, n=1)
            if i % 4 == 3:
                yield Wait()
        for _, prompt in (self._sent[0], self._choices.pick(self._sent), self._sent[-1]):
            yield self._request(prompt + self._tokens(1))
            yield Wait()

    def samples(self, size: int) -> Ops:
        """Many completions of one prompt."""
        fields = self._features.fields
        n = min(size, self._features.n_slots) if "n" in fields else 1
        yield self._request(self._fresh(20), n=n, max_tokens=3, **{"seed": size} if "seed" in fields else {})
        yield Wait()


class Direction(NamedTuple):
    opening: Callable[[Openings, int], Ops]
    room: Callable[[int], tuple[int, int]]
    """For a size: how many tokens the server must hold, and how many completions it should run at once."""


DOCUMENT = Direction(Openings.document, lambda size: (size + _SPARE, 2))
GENERATION = Direction(Openings.generation, lambda size: (size + _SPARE, 2))
THRONG = Direction(Openings.throng, lambda size: (12 * size + _SPARE, size))
TURNOVER = Direction(Openings.turnover, lambda size: (4 * size, 4))
SAMPLES = Direction(Openings.samples, lambda size: (24 * size + _SPARE, size))

TURNS: Mapping[int, tuple[Direction, int, int]] = {
    6: (DOCUMENT, 257, 513),
    9: (THRONG, 9, 17),
    13: (GENERATION, 257, 300),
    22: (THRONG, 65, 70),
    31: (TURNOVER, 65, 130),
    38: (SAMPLES, 9, 17),
    46: (DOCUMENT, 2049, 2100),
    96: (DOCUMENT, 4097, 4200),
}
"""The cases of each hundred that go far, with the least and the most size."""
