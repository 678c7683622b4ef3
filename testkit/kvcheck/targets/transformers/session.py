"""Case operations as calls of a transformers model and its caches."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvcheck import AnyModel, ContextOptions, Unsupported
from kvcheck.ext.scripted import Cache, Row, ScriptedSession
from kvcheck.targets.transformers.loading import Loaded, padding_arguments
from kvengine import Model, Refused


class TransformersSession(ScriptedSession):
    def __init__(self, loaded: Loaded, model: AnyModel, options: ContextOptions) -> None:
        if loaded.makes_own_cache and options.cache == "static":
            raise Unsupported(f"{model.arch} makes a cache of its own, and has no static one")
        super().__init__(loaded.dialect, loaded.model, model.n_vocab, options)
        self._loaded = loaded
        self._spec = model.memory_spec
        # Without a config every layer is a plain one, which suits only a model that is known to need nothing else.
        self._keeps_windows = options.swa_full and isinstance(model, Model) and self._spec.kind == "iswa"
        self._pads_right = options.cache == "right" and loaded.can_pad_between and self._spec.kind in ("kv", "sparse")

    def _feed(self, feeds: dict[int, list[int]]) -> None:
        if self._options.cache == "static":
            for seq, tokens in feeds.items():
                cache = self._cache_of(seq)
                if (cache.width if cache else 0) + len(tokens) > self._options.n_ctx:
                    raise Refused("the static cache is full")
        while feeds:
            first = next(iter(feeds))
            cache = self._cache_of(first)
            if cache is None:
                cache = self._new_cache([Row(seq) for seq in self._first_seqs(first, feeds)])
            elif not self._pads_right:  # padding in the middle would count towards a window and decay a state
                cache = self._apart(cache, [seq for seq in cache.seqs if seq in feeds])
            lengths = [len(feeds.get(seq, ())) for seq in cache.seqs]
            n = max(lengths) if self._pads_right or not cache.width else min(lengths)
            columns = [self._padded(cache, i, feeds, n) for i in range(len(cache.rows))]
            for i in range(0, n, self._options.n_ubatch):
                self._pass(cache, [row[i : i + self._options.n_ubatch] for row in columns])
            feeds = {
                seq: rest for seq, tokens in feeds.items() if (rest := tokens[n:] if seq in cache.seqs else tokens)
            }

    def _padded(self, cache: Cache, index: int, feeds: dict[int, list[int]], n: int) -> list[int]:
        """A row's next `n` columns. The row learns which of them are padding."""
        row = cache.rows[index]
        if row.seq is None:
            return [0] * n
        tokens = feeds.get(row.seq, [])[:n]
        blank, first = [0] * (n - len(tokens)), cache.width + (len(tokens) if self._pads_right else 0)
        cache.rows[index] = replace(row, padding=row.padding.union(range(first, first + len(blank))))
        return tokens + blank if self._pads_right else blank + tokens

    def _first_seqs(self, first: int, feeds: dict[int, list[int]]) -> list[int]:
        """The new sequences that start in one batch."""
        seqs = [seq for seq in feeds if self._cache_of(seq) is None] if self._options.kv_unified else [first]
        return [seq for seq in seqs if self._loaded.can_pad or len(feeds[seq]) == len(feeds[first])]

    def _new_cache(self, rows: list[Row]) -> Cache:
        options, run = self._options, self.program.run
        reusable = () if self._loaded.makes_own_cache else self._retired
        used = next((cache for cache in reusable if len(cache.rows) == len(rows)), None)
        self._caches.append(cache := Cache(used.name if used else self._new_name(), rows))
        if used:
            self._retired.remove(used)
            crops = options.cache == "select" and self._can_rewind(used, used.width)
            run(f"{cache.name}.crop({-used.width})" if crops else f"{cache.name}.reset()")
        elif self._loaded.makes_own_cache:
            run(f"{cache.name} = None")
        elif options.cache == "static":
            run(f"{cache.name} = StaticCache(config=model.config, max_cache_len={options.n_ctx})")
        elif self._keeps_windows:
            run(f"{cache.name} = DynamicCache()")
        else:
            run(f"{cache.name} = DynamicCache(config=model.config)")
        record = getattr(self.program[cache.name], "activate_past_recording", None)
        if record and options.n_rollback and not used:
            # Releases that cannot record a recurrent state take no argument.
            depth = f"recurrent_states_to_keep={options.n_rollback}" if inspect.signature(record).parameters else ""
            run(f"{cache.name}.activate_past_recording({depth})")
        return cache

    def _pass(self, cache: Cache, fed: list[list[int]]) -> None:
        loaded, start, n = self._loaded, cache.width, len(fed[0])
        paddings = [row.padding for row in cache.rows]
        arguments = f"torch.tensor({fed}), {loaded.keyword}={cache.name}, use_cache=True"
        is_static = self._options.cache == "static"
        # `generate` always has a mask. A caller that records may have none, unless ALiBi's bias is made from it.
        has_alibi = any(layer.slopes for layer in self._spec.attention)
        if any(paddings) or (is_static and (has_alibi or not self._options.n_rollback)):
            # A model without attention multiplies its input by the mask, which must then cover the new tokens alone.
            mask_from = start if self._spec.kind == "recurrent" else 0
            arguments += padding_arguments(
                paddings, start, start + n, positions=loaded.takes_positions, mask_from=mask_from
            )
        if loaded.makes_own_cache:
            self.program.run(f"output = model({arguments})")
            self.program.run(f"logits, {cache.name} = output.logits, output.{loaded.keyword}")
        else:
            self.program.run(f"logits = {'as_in_generate' if is_static else 'model'}({arguments}).logits")
        real = [[i for i in range(n) if start + i not in padding] for padding in paddings]
        self._took(cache, fed, [range(each[0], each[-1] + 1) if each else range(0) for each in real])

    def _keep_rows(self, cache: Cache, seqs: Collection[int]) -> None:
        if self._selects(cache):
            self._gather(cache, "batch_select_indices", [cache.index(seq) for seq in seqs])
        else:  # as in `generate`, a finished row stays and is fed padding
            cache.rows = [row if row.seq in seqs else replace(row, seq=None) for row in cache.rows]

    def _fork_in_place(self, cache: Cache, src: int, dst: int) -> bool:
        selects = self._selects(cache)
        free = [i for seq in (dst, None) for i, row in enumerate(cache.rows) if row.seq == seq]
        reorders = free and hasattr(self.program[cache.name], "reorder_cache")
        if not (self._options.kv_unified and (selects or reorders)):
            return False
        if dst not in cache.seqs:
            self._drop([dst])
        indices, place = list(range(len(cache.rows))), free[0] if free else len(cache.rows)
        indices[place : place + 1] = [cache.index(src)]
        if len(cache.rows) == 1:
            self.program.run(f"{cache.name}.batch_repeat_interleave(2)")
            cache.rows = cache.rows * 2
        else:
            self._gather(cache, "batch_select_indices" if selects else "reorder_cache", indices)
        cache.rows[place] = replace(cache.rows[place], seq=dst)
        return True

    def _gather(self, cache: Cache, method: str, indices: list[int]) -> None:
        self.program.run(f"{cache.name}.{method}(torch.tensor({indices}))")
        cache.rows = [cache.rows[i] for i in indices]

    def _selects(self, cache: Cache) -> bool:
        """Static and purely recurrent layers have no call that changes the number of rows."""
        layers = self._layers(cache) if self._options.cache == "select" else []
        return bool(layers) and all(hasattr(layer, "batch_select_indices") for layer in layers)

    def _can_rewind(self, cache: Cache, n: int) -> bool:
        from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

        def keeps_all(layer: Any) -> bool:
            if type(layer) is DynamicSlidingWindowLayer:
                return bool(cache.width < layer.sliding_window)
            if getattr(layer, "compression_tails", None) == {}:  # an indexer's keys, one for each token
                return not layer.is_sliding
            if hasattr(layer, "is_croppable"):
                return not hasattr(layer, "activate_past_recording")
            return type(layer) in (DynamicLayer, StaticLayer) and hasattr(layer, "crop")

        library_cache, layers = self.program[cache.name], self._layers(cache)
        if not (layers and getattr(library_cache, "is_croppable", True)):
            return False
        if any(row.seq is not None and max(row.padding, default=-1) >= cache.width - n for row in cache.rows):
            return False
        # A crop discards all that was recorded, and a state goes back only as far as it was asked to record.
        depth = min(cache.n_recent, self._options.n_rollback)
        return all(keeps_all(layer) or (n <= depth and getattr(layer, "record_past", False)) for layer in layers)

    def _rewind(self, cache: Cache, n: int) -> None:
        self.program.run(f"{cache.name}.crop({-n})")

    def _layers(self, cache: Cache) -> list[Any]:
        library_cache = self.program[cache.name]
        return list(getattr(getattr(library_cache, "self_attention_cache", library_cache), "layers", ()))
