"""What the server is sure to reuse, by the rules of `prefixes.py`."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvcheck.ext import Answer, Promise, Source

from .scheduler import Settings


@dataclass(frozen=True)
class Promises:
    settings: Settings
    can_rewind: bool
    """Whether the memory can go back to any token, as a window or a state cannot."""

    def __iter__(self) -> Iterator[Promise]:
        yield Promise("it keeps its latest entries in its context", lambda source: self._hit(source, offloaded=False))
        yield Promise("it finds again what it has offloaded", lambda source: self._hit(source, offloaded=True))

    def _hit(self, source: Source, *, offloaded: bool) -> int:
        if any(each.alongside for each in source.requests_since):  # one that is preempted stores its entries again
            return 0
        # Each later request also makes one older entry recent.
        n_newer = sum(each.query.n * (len(self._entries(each)) + 1) for each in source.requests_since)
        lengths = reversed(self._entries(source.earlier))
        kept = [length for i, length in enumerate(lengths, n_newer) if i < self._n_kept(source, offloaded=offloaded)]
        whole = max((length for length in kept if length <= source.n_shared), default=0)
        shared = min(source.n_shared, max(kept, default=0)) if self.can_rewind else 0
        return max(whole, shared - shared % self.settings.block_size)

    def _entries(self, answer: Answer) -> list[int]:
        """Their lengths, in the order in which a completion stores them."""
        n_prompt, n_skipped = len(answer.query.prompt), (answer.reused or 0) if answer.query.n == 1 else 0
        checkpoints = [n for n in self.settings.checkpoints(answer.query) if n_skipped < n < n_prompt]
        return [*checkpoints, n_prompt, answer.query.length - 1]

    def _n_kept(self, source: Source, *, offloaded: bool) -> int:
        """How many of the latest entries. Where cells run out, only the last is sure to stay in the context."""
        settings, lengths = self.settings, [each.query.n * each.query.length for each in source.all_requests]
        has_room = sum(lengths) + max(lengths) <= settings.n_ctx
        n_resident = settings.n_resident if has_room else min(settings.n_resident, 0 if source.since else 1)
        return n_resident + settings.n_offloaded if offloaded else n_resident
