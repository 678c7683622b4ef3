"""The stand-in for a model. What it computes at a position is a mark: a fingerprint of all that led there."""

import zlib
from collections.abc import Mapping

from kvcheck.targets.serving.client import Query

STOP = 127
"""The one token that is never sampled by chance."""

Slot = int | str
"""A mark, or the name of something that no request should read."""


class Text:
    """One completion of a request. Its tokens depend on nothing else, so they are known before they are computed."""

    def __init__(self, query: Query, index: int, stops: bool) -> None:
        """If it `stops`, its last token is `STOP`."""
        self.query, self.index = query, index
        self.tokens = list(query.prompt)
        self.marks: list[Slot] = []
        self._seed = -1 if query.seed is None else query.seed + index
        self._stop_at = len(query.prompt) + query.max_tokens - 1 if stops else None
        inputs: list[object] = list(query.prompt)
        for start, length, picture in query.images:
            inputs[start : start + length] = [(picture, length, i) for i in range(length)]
        self._last = zlib.crc32(ascii((query.salt, query.adapter)).encode())
        for each in inputs:
            self._mark(each)

    def grow(self, length: int) -> None:
        while len(self.tokens) < length:
            self.tokens.append(STOP if len(self.tokens) == self._stop_at else hash((self._last, self._seed)) % STOP)
            self._mark(self.tokens[-1])

    def _mark(self, input: object) -> None:
        self._last = hash((self._last, input))
        self.marks.append(self._last)


def author(mark: Slot, texts: Mapping[str, Text]) -> tuple[Text, int] | None:
    """The first text that has this mark, and its position there."""
    return next(((text, text.marks.index(mark)) for text in texts.values() if mark in text.marks), None)
