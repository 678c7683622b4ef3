"""Fingerprints in real tensors on the CPU, laid out by vLLM, for a connector that moves the bytes itself.

Every eight bytes of a slot hold its fingerprint, under a mask that is of their layer, head and place alone.
So a copy that drops, mixes or misplaces any of them shows.
"""

import functools
import importlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kvcheck.ext import Slot, Slots
from kvcheck.targets.vllm.layers import Heads
from kvcheck.targets.vllm.memory import ZEROS, Lane, Layer, Memory, RunnerRow

SMALL_HEADS = Heads(n=2, size=8)
_MIXED = "bytes that do not belong together there"
_NAMES = {0: ZEROS}
"""What is no fingerprint, by the number that stands for it."""


def allocated(config: Any, cache: Any) -> dict[str, Any]:
    """By each layer's name, as views of one buffer [worker/gpu/attn_utils.py: init_kv_cache]."""
    allocate = importlib.import_module("vllm.v1.worker.utils").allocate_kv_cache
    return dict(allocate(cache, torch.device("cpu"), config.cache_config.get_resolved_kv_cache_layout()))


def our_views(tensors: Mapping[str, Any], share: Callable[[Any], None]) -> dict[str, Any]:
    """A connector may reshape those that it is given. These follow the buffer to where `share` moves it."""
    buffer = torch.empty(0, dtype=torch.int8).set_(next(iter(tensors.values())).untyped_storage())
    share(buffer)
    return {
        name: each.new_empty(0).set_(buffer.untyped_storage(), each.storage_offset(), each.shape, each.stride())
        for name, each in tensors.items()
    }


class TensorMemory(Memory):
    def __init__(
        self, slots: Slots, tensors: Mapping[str, Any], layers: Mapping[str, Layer], groups: Sequence[Any]
    ) -> None:
        super().__init__(slots)
        self._pages = [tensors[name].view(torch.int64).numpy().swapaxes(1, 2) for name in layers]
        """Each layer's, by block, token, head and word. A state's has one token and one head."""
        self._layers_of: defaultdict[tuple[int, Layer], list[int]] = defaultdict(list)
        for i, group in enumerate(groups):
            for name in group.layer_names:
                self._layers_of[i, layers[name]].append([*layers].index(name))

    def zero(self, id: int) -> None:
        for pages in self._pages:
            pages[id] = 0

    def copy(self, src: int, dst: int) -> None:
        for pages in self._pages:
            pages[dst] = pages[src]

    def spoil(self, name: str) -> None:
        for pages in self._pages:
            pages[...] = _number(name)

    def bytes_of(self, ids: Sequence[int]) -> bytes:
        return b"".join(pages[ids].tobytes() for pages in self._pages)

    def held(self, id: int, lane: Lane, length: int) -> list[Slot]:
        words, masks = (np.concatenate(each, axis=1) for each in zip(*self._words(id, lane, length), strict=True))
        numbers = (words ^ masks).reshape(length, -1)
        is_whole = (numbers == numbers[:, :1]).all(axis=1)
        return [
            _NAMES.get(number, number) if whole else _damage(slot)
            for number, whole, slot in zip(numbers[:, 0].tolist(), is_whole.tolist(), words, strict=True)
        ]

    def fill(self, row: RunnerRow, lane: Lane, id: int, length: int, start: int, values: Sequence[Slot]) -> None:
        numbers = np.array([*map(_number, values)], np.int64)[:, None, None]
        for words, masks in self._words(id, lane, length):
            words[start : start + len(values)] = numbers ^ masks

    def _words(self, id: int, lane: Lane, length: int) -> Iterator[tuple[Any, Any]]:
        """For each of the lane's layers: its slots in a block, by slot, head and word, and the masks of one slot."""
        for i in self._layers_of[lane.group, lane.layer]:
            words = self._pages[i][id]
            if lane.layer.kind == "state":
                words = words[0, 0, : words.size - words.size % length].reshape(length, 1, -1)
            yield words, _masks(i, words[:1].shape)


@functools.cache
def _masks(layer: int, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(layer).integers(2**63, size=shape)


def _number(content: Slot) -> int:
    if isinstance(content, int):
        return content
    _NAMES[number := zlib.crc32(content.encode())] = content
    return number


def _damage(words: Any) -> str:
    """Only zeroing and spoiling write without masks."""
    first = int(words.flat[0])
    return _NAMES.get(first, _MIXED) if (words == first).all() else _MIXED
