"""Case operations as calls of ONNX Runtime GenAI's generators. Each holds a sequence, or a batch of them."""

from collections.abc import Collection, Sequence

from kvcheck import AnyModel, ContextOptions, Refused, Unsupported
from kvcheck.ext.scripted import Cache, Row, ScriptedSession
from kvcheck.targets.onnxruntime.loading import Loaded

_LARGEST_BATCH = 32


class OnnxRuntimeSession(ScriptedSession):
    def __init__(self, loaded: Loaded, model: AnyModel, options: ContextOptions) -> None:
        if options.n_ctx > loaded.context_length:
            raise Unsupported(f"a generator may not be longer than the model's context of {loaded.context_length}")
        super().__init__(loaded.dialect, loaded.model, model.n_vocab, options)
        self._has_states = bool(model.memory_spec.states)
        self._pad, self._special = loaded.pad, {loaded.pad, *loaded.stops}
        """In a batch these mean padding, or the end of a row."""

    def _feed(self, feeds: dict[int, list[int]]) -> None:
        new = [seq for seq, tokens in feeds.items() if not self._cache_of(seq) and self._special.isdisjoint(tokens)]
        if self._options.kv_unified and len(new) > 1:
            new = new[:_LARGEST_BATCH]
            self._append(self._new_cache(new), [feeds.pop(seq) for seq in new])
        for cache in self._caches:
            while len(cache.rows) > 1 and self._can_generate(cache, feeds):
                self._generate(cache, [0 if row.seq is None else feeds[row.seq].pop(0) for row in cache.rows])
        for seq, tokens in feeds.items():
            for start in range(0, len(tokens), self._options.n_ubatch):
                cache, chunk = self._alone(seq), tokens[start : start + self._options.n_ubatch]
                if len(chunk) == 1 and self._can_generate(cache, {seq: chunk}):
                    self._generate(cache, chunk)
                else:
                    self._append(cache, [chunk])

    def _can_generate(self, cache: Cache, feeds: dict[int, list[int]]) -> bool:
        """It takes logits to choose from, which a rewind discards, and a next token for each row."""
        has_tokens = all(feeds.get(seq) and feeds[seq][0] not in self._special for seq in cache.seqs)
        return has_tokens and cache.n_recent > 0 and cache.width < self._options.n_ctx

    def _generate(self, cache: Cache, tokens: list[int]) -> None:
        self.program.run(f"logits = generate({cache.name}, {tokens})")
        self._took(cache, [[token] for token in tokens], [range(1)] * len(tokens))

    def _append(self, cache: Cache, rows: Sequence[list[int]]) -> None:
        """Padded on the right, as by the library's own `encode_batch`."""
        padded = [row + [self._pad] * (max(map(len, rows)) - len(row)) for row in rows]
        self.program.run(f"logits = append({cache.name}, {padded})")
        self._took(cache, padded, [range(len(row)) for row in rows])

    def _alone(self, seq: int) -> Cache:
        """A batch cannot append or rewind, so a row that must is read again by a generator of its own."""
        cache = self._cache_of(seq)
        if cache and len(cache.rows) == 1:
            return cache
        tokens = cache.rows[cache.index(seq)].tokens if cache else ()
        self._drop([seq])
        alone = self._new_cache([seq])
        if tokens:
            self.program.run(f"append({alone.name}, {[list(tokens)]})")
            alone.rows, alone.width, alone.n_recent = [Row(seq, tokens)], len(tokens), len(tokens)
        return alone

    def _new_cache(self, seqs: Sequence[int]) -> Cache:
        used = next((cache for cache in self._retired if len(cache.rows) == len(seqs)), None)
        if used:
            self._retired.remove(used)
        if used and not self._has_states and self._rewound(used, 0):
            name = used.name
        else:
            name, shared = self._new_name(), self._options.cache == "default"
            self.program.run(f"{name} = new_generator({len(seqs)}, {self._options.n_ctx}, shared={shared})")
        self._caches.append(cache := Cache(name, [Row(seq) for seq in seqs]))
        return cache

    def _apart(self, cache: Cache, seqs: Collection[int]) -> Cache:
        [seq] = seqs
        return self._alone(seq)

    def _keep_rows(self, cache: Cache, seqs: Collection[int]) -> None:
        cache.rows = [row if row.seq in seqs else Row(None) for row in cache.rows]

    def _can_rewind(self, cache: Cache, n: int) -> bool:
        return len(cache.rows) == 1 and not self._has_states

    def _rewind(self, cache: Cache, n: int) -> None:
        if not self._rewound(cache, cache.width - n):
            raise Refused("the window has moved on")

    def _rewound(self, cache: Cache, length: int) -> bool:
        self.program.run(f"rewound = try_to_rewind({cache.name}, {length})")
        return bool(self.program["rewound"])
