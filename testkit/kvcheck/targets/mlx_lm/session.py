"""Case operations as calls of an mlx-lm model and its caches, in the order in which `BatchGenerator` makes them."""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvcheck import AnyModel, ContextOptions, Unsupported
from kvcheck.ext.scripted import Cache, Dialect, Row, ScriptedSession, adapt_folder

GROUP_SIZE = 32
"""The smallest that MLX quantises."""

_CACHE_NAMES = "ArraysCache KVCache load_prompt_cache make_prompt_cache save_prompt_cache trim_prompt_cache"
_PAD_LEFT = """\
def pad_left(cache, padding):
    for part in (part for layer in cache for part in getattr(layer, "caches", [layer])):
        if isinstance(part, ArraysCache):  # its prepare takes no left padding
            part.left_padding = mx.array(padding)
        else:
            part.prepare(left_padding=padding)
"""
_MASKED = '''\
class Masked(KVCache):
    """What max_kv_size promises, for a single pass: a token sees the first 4 tokens, and the latest."""

    def __init__(self, size):
        super().__init__()
        self.n_latest = size - 4

    def make_mask(self, n, **_):
        key, query = mx.arange(n), mx.arange(n)[:, None]
        return (key <= query) & ((key < 4) | (query - key < self.n_latest))
'''

_DIALECT = Dialect(
    imports={
        "copy": "import copy",
        "tempfile": "import tempfile",
        "mx": "import mlx.core as mx",
        "np": "import numpy as np",
        "load_model": "from mlx_lm.utils import load_model",
        "maybe_quantize_kv_cache": "from mlx_lm.generate import maybe_quantize_kv_cache",
        **{name: f"from mlx_lm.models.cache import {name}" for name in _CACHE_NAMES.split()},
    },
    # Compiling for the CPU needs a C++ compiler, and takes seconds for each kernel.
    load="mx.set_default_device(mx.{device})\nmx.disable_compile()\nmodel, _ = load_model(folder)",
    cacheless="model(mx.array([tokens]))[0]",
    to_numpy="np.array({})",
    adapt=adapt_folder,
    definitions={"pad_left": _PAD_LEFT, "Masked": _MASKED},
)


def dialect_for(model: AnyModel, device: str, max_kv_size: int | None = None) -> Dialect:
    dialect = replace(_DIALECT, load=_DIALECT.load.format(device=device))
    if max_kv_size:
        cache = f"[Masked({max_kv_size}) for _ in model.layers]"
    elif any(layer.source is not None for layer in model.memory_spec.attention):
        cache = "make_prompt_cache(model)"  # layers share their keys only through a cache
    else:
        return dialect
    return replace(dialect, cacheless=f"model(mx.array([tokens]), cache={cache})[0]")


def _can_merge(empty: list[Any]) -> bool:
    """A release whose own batches never start from empty caches need not take them."""
    try:
        for layer in empty:
            layer.merge([layer])
    except (ValueError, StopIteration):
        return False
    return True


class MlxLmSession(ScriptedSession):
    def __init__(self, module: Any, model: AnyModel, options: ContextOptions, device: str) -> None:
        size = options.max_kv_size
        # A model that makes its own cache is documented to ignore the size.
        dialect = dialect_for(model, device, None if hasattr(module, "make_cache") else size)
        super().__init__(dialect, module, model.n_vocab, options)
        self._make = f"make_prompt_cache(model, max_kv_size={size})" if size else "make_prompt_cache(model)"
        layers = self.program.ask(self._make)
        parts = [part for layer in layers for part in getattr(layer, "caches", [layer])]
        self._quantised = options.cache_type == "q8_0"
        # mlx-lm's server makes the same test.
        self._batches = options.kv_unified and not self._quantised and all(hasattr(part, "merge") for part in parts)
        self._always_batched = self._batches and options.cache == "batch"
        self._merges_empty = self._batches and _can_merge(layers)
        self._files: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._files:
            self._files.cleanup()

    def _feed(self, feeds: dict[int, list[int]]) -> None:
        step = self._options.n_ubatch
        new = {seq: tokens for seq, tokens in feeds.items() if self._cache_of(seq) is None}
        if self._batches and not self._merges_empty:  # so a prompt starts alone
            for seq, tokens in new.items():
                self._caches.append(cache := Cache(self._empty(), [Row(seq)]))
                self._pass(cache, [tokens[:step]])
            feeds = {seq: left for seq, tokens in feeds.items() if (left := tokens[step:] if seq in new else tokens)}
        elif self._batches and self._options.cache == "left" and len(new) > 1:
            self._start_left_padded(new)
            feeds = {seq: tokens for seq, tokens in feeds.items() if seq not in new}
        while feeds:
            seqs = list(feeds) if self._batches else [next(iter(feeds))]
            cache = self._together(seqs)
            self._pass(cache, [feeds[seq][:step] for seq in cache.seqs])
            feeds = {seq: left for seq, tokens in feeds.items() if (left := tokens[step:] if seq in seqs else tokens)}

    def _start_left_padded(self, prompts: dict[int, list[int]]) -> None:
        cache, width = self._together(list(prompts)), max(map(len, prompts.values()))
        padding = [width - len(prompts[seq]) for seq in cache.seqs]
        rows = [[0] * n + prompts[seq] for n, seq in zip(padding, cache.seqs, strict=True)]
        self.program.run(f"pad_left({cache.name}, {padding})")
        for start in range(0, width, self._options.n_ubatch):
            fed = [row[start : start + self._options.n_ubatch] for row in rows]
            self.program.run(f"logits = model(mx.array({fed}), cache={cache.name})")
            self._took(cache, fed, [range(max(n - start, 0), len(fed[0])) for n in padding])
        self._each_layer(cache, "finalize()")

    def _pass(self, cache: Cache, chunks: list[list[int]]) -> None:
        run, lengths = self.program.run, [len(chunk) for chunk in chunks]
        padding = [max(lengths) - length for length in lengths]
        fed = [chunk + [0] * n for chunk, n in zip(chunks, padding, strict=True)]
        if any(padding):
            self._each_layer(cache, f"prepare(lengths={lengths}, right_padding={padding})")
        run(f"logits = model(mx.array({fed}), cache={cache.name})")
        if any(padding):
            self._each_layer(cache, "finalize()")
        self._took(cache, fed, [range(length) for length in lengths])
        if self._quantised and not any(hasattr(layer, "bits") for layer in self.program[cache.name]):
            arguments = f"quantized_kv_start=0, kv_group_size={GROUP_SIZE}, kv_bits=8"
            try:
                run(f"maybe_quantize_kv_cache({cache.name}, {arguments})")
            except (NotImplementedError, ValueError) as error:
                raise Unsupported(f"mlx-lm does not quantise this cache: {str(error).partition('.')[0]}") from None

    def _together(self, seqs: list[int]) -> Cache:
        """One cache whose rows are these sequences."""
        for seq in seqs:
            if self._cache_of(seq) is None:
                self._caches.append(Cache(self._empty(), [Row(seq)]))
        touched = [cache for cache in self._caches if set(cache.seqs) & set(seqs)]
        if self._always_batched:
            return self._extended([self._apart(cache, [s for s in cache.seqs if s in seqs]) for cache in touched])
        if len(touched) == 1 and set(touched[0].seqs) == set(seqs):
            return touched[0]
        singles = [self._single(cache, seq) for seq in seqs for cache in touched if seq in cache.seqs]
        self._drop(seqs)
        self._caches.append(cache := singles[0] if len(singles) == 1 else self._merged(singles))
        return cache

    def _empty(self) -> str:
        """The name of a new cache, or of a used one from which more than it held has been trimmed."""
        while self._retired and self._options.cache != "left":  # padding can be added only to a new one
            used = self._retired.pop()
            if not used.batched and (n := len(used.rows[0].tokens)) and self._can_rewind(used, n):
                self._rewind(used, n + 1)
                return used.name
        self.program.run(f"{(name := self._new_name())} = {self._make}")
        return name

    def _extended(self, parts: list[Cache]) -> Cache:
        batches, singles = [part for part in parts if part.batched], [part for part in parts if not part.batched]
        first, *others = [*batches, self._merged(singles)] if singles else batches
        for other in others:
            self.program.run(f"for layer, other in zip({first.name}, {other.name}):\n    layer.extend(other)")
            first.rows = first.rows + other.rows
        self._caches = [*(cache for cache in self._caches if cache not in parts), first]
        return first

    def _merged(self, singles: list[Cache]) -> Cache:
        merged = Cache(self._new_name(), [single.rows[0] for single in singles], batched=True)
        names = ", ".join(single.name for single in singles)
        self.program.run(f"{merged.name} = [layers[0].merge(list(layers)) for layers in zip({names})]")
        return merged

    def _single(self, cache: Cache, seq: int) -> Cache:
        """The cache itself if it is not a batch, else one row extracted from it."""
        if not cache.batched:
            return cache
        single = Cache(self._new_name(), [cache.rows[cache.index(seq)]])
        self.program.run(f"{single.name} = [layer.extract({cache.index(seq)}) for layer in {cache.name}]")
        return single

    def _copy(self, cache: Cache, seqs: Collection[int]) -> Cache:
        if cache.batched and len(seqs) == 1 and not self._always_batched:
            return self._single(cache, *seqs)
        return super()._copy(cache, seqs)

    def _keep_rows(self, cache: Cache, seqs: Collection[int]) -> None:
        indices = sorted(cache.index(seq) for seq in seqs)
        self._each_layer(cache, f"filter({indices})")
        cache.rows = [cache.rows[i] for i in indices]

    def _can_rewind(self, cache: Cache, n: int) -> bool:
        """A trim may stop short and say so. Trying it on a copy keeps a refusal from changing anything."""
        return bool(self.program.ask(f"trim_prompt_cache(copy.deepcopy({cache.name}), {n})") == n)

    def _rewind(self, cache: Cache, n: int) -> None:
        self.program.run(f"trim_prompt_cache({cache.name}, {n})")

    def _store(self, cache: Cache, seqs: Collection[int]) -> Cache:
        if self._files is None:
            self.program.run("files = tempfile.TemporaryDirectory()")
            self._files = self.program["files"]
        whole = len(seqs) > 1 or not cache.batched
        part = cache if whole else self._single(cache, *seqs)
        stored = replace(part, name=f'f"{{files.name}}/{self._new_name()}.safetensors"')
        self.program.run(f"save_prompt_cache({stored.name}, {part.name})")
        return stored

    def _restore(self, stored: Cache) -> Cache:
        cache = replace(stored, name=self._new_name())
        self.program.run(f"{cache.name} = load_prompt_cache({stored.name})")
        return cache

    def _each_layer(self, cache: Cache, call: str) -> None:
        self.program.run(f"for layer in {cache.name}:\n    layer.{call}")
