"""What LMCache is sure to give back: the whole chunks of a prompt, while it has had no need to evict them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from kvcheck.ext import Options, Promise, Source, common_length
from kvcheck.targets.lmcache.options import WATERMARK, chunk_size, is_lazy
from kvengine.ext import MemorySpec

_USUAL = "LMCache gives back the whole chunks of a prompt"
_PARTLY_CACHED = "LMCache stores a prompt that begins with what vLLM had cached of an answer"
_AFTER_AN_OUTAGE = "LMCache is used again once its server is back"
_AFTER_AN_EARLY_OUTAGE = "LMCache is used once its server is back, by a worker that had not used it before"


@dataclass(frozen=True)
class CachePromises:
    """The same chunks are due in each circumstance, but a loss is told in the words of its own."""

    memory: MemorySpec
    options: Options

    def __iter__(self) -> Iterator[Promise]:
        """vLLM keeps a state only where a step ends, so which of those are stored is left to a baseline."""
        options = self.options
        if options["idles"] and not (is_lazy(options) or options["draft"] or self.memory.states):
            for text in (_USUAL, _PARTLY_CACHED, _AFTER_AN_OUTAGE, _AFTER_AN_EARLY_OUTAGE):
                yield Promise(text, partial(self._n_due, text))

    @cached_property
    def _chunk(self) -> int:
        return chunk_size(self.options, self.memory)

    def _n_due(self, text: str, source: Source) -> int:
        if self._circumstance(source) != text or not self._fits(source):
            return 0
        return min(source.n_shared, source.n_prompt) // self._chunk * self._chunk

    def _circumstance(self, source: Source) -> str | None:
        """None if the chunks may be gone."""
        restart, requests, reused = self.options["restart"], source.all_requests, source.earlier.reused or 0
        n_before, n_unharmed = requests.index(source.earlier), self.options["restart_request"] - 1
        if self.memory.windows and reused:  # vLLM then never had what lay before the window
            return None
        if restart == "both" and not self.options["lmcache_disk"]:
            return None
        if restart in ("server", "server-briefly") and len(requests) >= n_unharmed:
            if n_before <= n_unharmed or reused:  # what vLLM has from before is not stored again
                return None
            stored = (each for each in requests[:n_unharmed] if not each.alongside and not each.aborted)
            has_stored = any(len(each.query.prompt) >= self._chunk for each in stored)
            return _AFTER_AN_OUTAGE if has_stored else _AFTER_AN_EARLY_OUTAGE
        prompt = source.earlier.query.prompt
        shared = [(each, common_length(each.text(), prompt)) for each in requests[:n_before]]
        has_an_answer = any(n > len(each.query.prompt) for each, n in shared)
        return _PARTLY_CACHED if has_an_answer and self.options["enable_prefix_caching"] else _USUAL

    def _fits(self, source: Source) -> bool:
        options = self.options
        n_chunks = sum(each.query.n * (each.query.length // self._chunk) for each in source.all_requests)
        if options["lmcache_disk"] == "fs_native":
            if options["lmcache_eviction"] == "isolatedlru":  # it allows a salt nothing until that has a quota
                return False
            if n_chunks >= WATERMARK * options["n_on_disk"]:
                return False
        return bool(n_chunks < WATERMARK * options["n_offloaded"])
