"""Case operations as calls of a transformers model and its caches."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import ContextOptions
from kvcheck.errors import Unsupported
from kvcheck.models.catalogue import AnyModel
from kvcheck.targets.scripted.cache import Cache, Row
from kvcheck.targets.scripted.session import ScriptedSession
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
        self._retired: list[Cache] = []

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
                cache = self._new_cache(self._first_rows(first, feeds))
                n = len(feeds[first]) + cache.rows[0].padding
            else:
                # Padding in the middle would count towards a window and decay a state, so rows part instead.
                cache = self._apart(cache, [seq for seq in cache.seqs if seq in feeds])
                n = min(len(feeds[seq]) for seq in cache.seqs)
            columns = []
            for row in cache.rows:
                padding = 0 if cache.width else row.padding
                columns.append([0] * n if row.seq is None else [0] * padding + feeds[row.seq][: n - padding])
                if row.seq is not None:
                    feeds[row.seq] = feeds[row.seq][n - padding :]
            for i in range(0, n, self._options.n_ubatch):
                self._pass(cache, [row[i : i + self._options.n_ubatch] for row in columns])
            feeds = {seq: tokens for seq, tokens in feeds.items() if tokens}

    def _first_rows(self, first: int, feeds: dict[int, list[int]]) -> list[Row]:
        """The new sequences that start in one batch."""
        seqs = [seq for seq in feeds if self._cache_of(seq) is None] if self._options.kv_unified else [first]
        seqs = [seq for seq in seqs if self._loaded.can_pad or len(feeds[seq]) == len(feeds[first])]
        return [Row(seq, padding=max(len(feeds[other]) for other in seqs) - len(feeds[seq])) for seq in seqs]

    def _new_cache(self, rows: list[Row]) -> Cache:
        options, run = self._options, self.program.run
        used = next((cache for cache in self._retired if len(cache.rows) == len(rows)), None)
        self._caches.append(cache := Cache(used.name if used else self._new_name(), rows))
        if used:
            self._retired.remove(used)
            run(f"{cache.name}.reset()")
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
        if any(paddings):
            # A model without attention multiplies its input by the mask, which must then cover the new tokens alone.
            mask_from = start if self._spec.kind == "recurrent" else 0
            arguments += padding_arguments(
                paddings, start, start + n, positions=loaded.takes_positions, mask_from=mask_from
            )
        if loaded.makes_own_cache:
            self.program.run(f"output = model({arguments})")
            self.program.run(f"logits, {cache.name} = output.logits, output.{loaded.keyword}")
        else:
            self.program.run(f"logits = model({arguments}).logits")
        self._took(cache, fed, [range(min(max(padding - start, 0), n), n) for padding in paddings])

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
        # A crop discards all that was recorded, and a state goes back only as far as it was asked to record.
        depth = min(cache.n_recent, self._options.n_rollback)
        return all(keeps_all(layer) or (n <= depth and getattr(layer, "record_past", False)) for layer in layers)

    def _rewind(self, cache: Cache, n: int) -> None:
        self.program.run(f"{cache.name}.crop({-n})")

    def _retire(self, cache: Cache) -> None:
        super()._retire(cache)
        if not self._loaded.makes_own_cache:
            self._retired.append(cache)

    def _layers(self, cache: Cache) -> list[Any]:
        library_cache = self.program[cache.name]
        return list(getattr(getattr(library_cache, "self_attention_cache", library_cache), "layers", ()))
