"""What vLLM is sure to reuse: whole blocks, while its pool or its host has had no need to evict them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kvcheck.ext import Answer, Options, Promise, Source
from kvcheck.targets.vllm.options import config_arguments, has_draft_layer, layers_of, wider_kind
from kvengine.ext import MemorySpec

LEVERS = {
    "enable_prefix_caching": (True,),
    "retention_blocks": (None,),
    "enable_mamba_shared_prefix_checkpoint": (True,),
    "n_spare_blocks": (1023,),
    "draft": (None,),
    "block_size": (1,),
}
_AHEAD = 4
"""Tokens or states for which a request may hold blocks, beyond its own and its drafts: those of steps in flight."""


@dataclass(frozen=True)
class Promises:
    memory: MemorySpec
    options: Options

    def __iter__(self) -> Iterator[Promise]:
        options = self.options
        if not options["enable_prefix_caching"] or options.get("connector") or options.get("transfer_fails_one_in"):
            return
        if self.memory.states and "retention_blocks" not in options:  # such a release names no state that it keeps
            return
        if self.memory.kind not in ("kv", "sparse"):
            yield Promise("it keeps the windows and states of a prompt's last whole block", self._last_block)
            return
        yield Promise("it keeps whole blocks in its pool", self._pool)
        stores_all = options.get("access_mode", "readwrite") == "readwrite" and not options.get("store_threshold")
        if options["offload"] == "native" and stores_all and options["idles"] and not options["draft"]:
            yield Promise("it finds again what it has offloaded", self._host)

    @cached_property
    def _block(self) -> int:
        return int(config_arguments(self.options, self.memory)["cache"]["block_size"])

    def _whole(self, n_tokens: int, n_blocks: int = 1) -> int:
        """A drafter's keys depend on the next token, so a hit gives up its last block."""
        size = n_blocks * self._block * (2 if wider_kind(self.options) else 1)
        return (n_tokens // size - has_draft_layer(self.options)) * size

    def _n_blocks(self, answer: Answer) -> int:
        return answer.query.n * ((answer.query.length + int(self.options["n_draft"]) + _AHEAD) // self._block + 1)

    def _pool(self, source: Source) -> int:
        n_groups = 1 + bool(wider_kind(self.options))
        n_blocks = self.options["n_ctx"] // self._block + self.options["n_spare_blocks"] // n_groups
        later = source.requests_since
        fits = sum(map(self._n_blocks, (source.earlier, *later))) <= n_blocks
        is_kept = not later or (fits and not any(each.alongside for each in later))
        return self._whole(source.n_shared) if is_kept else 0

    def _host(self, source: Source) -> int:
        fits = sum(map(self._n_blocks, source.all_requests)) <= self.options["n_offloaded"]
        return (
            self._whole(min(source.n_shared, source.n_prompt), self.options.get("blocks_per_chunk", 1)) if fits else 0
        )

    def _last_block(self, source: Source) -> int:
        """`prefix_cache_retention_interval` calls it the replay boundary."""
        if self.memory.states and wider_kind(self.options):  # states are then kept where no hit can end
            return 0
        n_draft = self.options["n_draft"] if self.options["draft"] else 0
        n_later = (source.earlier.query.max_tokens + n_draft) // self._block + _AHEAD + n_draft
        n_free, layers = self.options["n_spare_blocks"], layers_of(self.memory)
        if ("full", 0) in layers:  # the pool holds a whole context of theirs
            n_free += (self.options["n_ctx"] - source.earlier.query.length) // (2 * self._block)
        has_room = len(layers) * n_later <= n_free
        return self._whole(source.n_prompt - 1) if has_room and source.has_the_prompt and not source.since else 0
