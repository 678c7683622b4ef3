"""A stand-in for a scheduler's worker and model. What it computes at a position is a fingerprint of all that led there.

So a slot that is read can be compared exactly with what it should hold, with no model and no device.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from kvcheck.protocols.client import READS, Breach, Query

STOP = 127
"""The one token that is never sampled by chance."""

Slot = int | str
"""A fingerprint, or the name of something that no request should read."""
UNWRITTEN = "nothing yet"


class Completion:
    """One completion of a request. Its tokens depend on nothing else, so they are known before they are computed."""

    def __init__(self, query: Query, index: int = 0, *, stops: bool = False) -> None:
        """If it `stops`, its last token is `STOP`."""
        self.query, self.index = query, index
        self.tokens = list(query.prompt)
        self.fingerprints: list[Slot] = []
        self._seed = -1 if query.seed is None else query.seed + index
        self._stop_at = len(query.prompt) + query.max_tokens - 1 if stops else None
        inputs: list[object] = list(query.prompt)
        for start, length, picture in query.images:
            inputs[start : start + length] = [(picture, length, i) for i in range(length)]
        self._last = zlib.crc32(ascii((query.salt, query.adapter)).encode())
        for each in inputs:
            self._compute(each)

    def grow(self, length: int) -> None:
        """Sample tokens until there are so many, the prompt's included."""
        while len(self.tokens) < length:
            self.tokens.append(STOP if len(self.tokens) == self._stop_at else hash((self._last, self._seed)) % STOP)
            self._compute(self.tokens[-1])

    def begins_with(self, text: Sequence[int]) -> bool:
        """Whether the text is so much of this one. The last token that was asked for may be `STOP` instead."""
        if len(text) == self.query.length and text[-1] == STOP:
            text = text[:-1]
        self.grow(len(text))
        return list(text) == self.tokens[: len(text)]

    def _compute(self, input: object) -> None:
        self._last = hash((self._last, input))
        self.fingerprints.append(self._last)


class Slots:
    """A cache whose slots the scheduler names as it likes, such as by block and offset."""

    def __init__(self) -> None:
        self.completions: dict[str, Completion] = {}
        """By the scheduler's name for each. They tell whose fingerprint it is that lies in a wrong slot."""
        self.held: dict[Hashable, Slot] = {}
        """To copy, swap out or drop a slot, edit this."""
        self._n_reads = 0

    def write(self, places: Sequence[Hashable], completion: Completion, start: int) -> None:
        """Compute the completion's positions from `start` on, one into each place."""
        completion.grow(start + len(places))
        self.held.update(zip(places, completion.fingerprints[start:], strict=False))

    def expect(self, places: Sequence[Hashable], completion: Completion, start: int = 0) -> None:
        """Read them, as attention does. Raises `Breach` unless they hold the completion's positions from `start` on."""
        found = [self.held.get(place, UNWRITTEN) for place in places]
        self.compare(found, completion, start, where=lambda position: f"slot {places[position - start]}")

    def compare(
        self,
        found: Sequence[Slot],
        completion: Completion,
        start: int,
        *,
        where: Callable[[int], str],
        reader: str = "a token",
        ahead: int = 0,
    ) -> None:
        """`expect`, for a worker that stores the slots itself. A drafter's may hold what is some positions `ahead`."""
        self._n_reads += len(found)
        completion.grow(start + ahead + len(found))
        wanted = completion.fingerprints[start + ahead : start + ahead + len(found)]
        if found == wanted:
            return
        for position, (slot, right) in enumerate(zip(found, wanted, strict=True), start):
            if slot != right:
                authors = (each for each in (completion, *self.completions.values()) if slot in each.fingerprints)
                author = next(authors, None)
                what = whose = str(slot)
                if author:
                    what = "another position" if author is completion else "another text"
                    whose = f"position {author.fingerprints.index(slot) - ahead} of request {author.query.id}"
                id = completion.query.id
                detail = f"Request {id} reads its position {position} in {where(position)}, and finds {whose}."
                raise Breach(f"{reader} reads {what}", detail, id, leaks=author not in (None, completion))

    def counts(self) -> Counter[str]:
        """For the server's own `counts`. A run is inconclusive without them."""
        return Counter({READS: self._n_reads})
