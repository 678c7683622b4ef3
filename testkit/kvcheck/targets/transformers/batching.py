"""transformers' continuous batching. Its loop runs here, not in a thread, so that a case always does the same."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from kvcheck import Query, Token, Update


class BatchingServer:
    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._model, self._attention = model, model.config._attn_implementation
        self._manager = model.init_continuous_batching(
            generation_config=GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=ContinuousBatchingConfig(**options, return_logprobs=True),
        )
        try:
            self._manager.warmup()  # which makes the cache, and starts no thread
        except Exception:
            self.close()
            raise
        self._processor = self._manager.batch_processor
        self._counts: Counter[str] = Counter()
        self._n_seen: Counter[str] = Counter()
        self._reused: dict[str, int] = {}
        cache, scheduler = self._processor.cache, self._processor.scheduler
        self._observe(cache, "search_prefix_match", lambda length, id, prompt: self._reused.setdefault(id, length))
        if hasattr(cache, "evict_cached_blocks"):
            self._observe(cache, "evict_cached_blocks", lambda any_went: self._counts.update(evictions=any_went))
        self._observe(scheduler, "add_waiting_request", lambda _, state: self._counts.update(preemptions=1))

    def send(self, query: Query) -> None:
        self._manager.num_return_sequences = query.n
        self._manager.add_request(list(query.prompt), query.id, query.max_tokens, streaming=True)
        self._counts["preemptions"] -= 1  # its first wait is none

    def step(self) -> Iterator[Update]:
        if self._processor.prepare_next_batch():
            self._manager._generation_step()
            self._processor.update_batch()
        outputs = self._manager.output_router.output_queue
        while not outputs.empty():
            output = outputs.get()
            id, _, child = output.request_id.partition("__child#")
            tokens = list(map(Token, output.generated_tokens, output.logprobs))[self._n_seen[output.request_id] :]
            self._n_seen[output.request_id] += len(tokens)
            index = int(child) + 1 if child else 0
            yield Update(id, tokens, index, self._reused.get(id), output.is_finished(), output.error)

    def abort(self, id: str) -> None:
        self._manager.cancel_request(id)

    def counts(self) -> Mapping[str, int]:
        return +self._counts

    def close(self) -> None:
        self._model.set_attn_implementation(self._attention)

    def _observe(self, owner: Any, name: str, note: Any) -> None:
        """The library keeps no counts of its own."""
        method = getattr(owner, name)

        def observed(*arguments: Any) -> Any:
            note(result := method(*arguments), *arguments)
            return result

        setattr(owner, name, observed)


def cacheless(model: Any, text: tuple[int, ...]) -> list[float]:
    """The highest logprob after one pass over the text."""
    return [model(torch.tensor([text]), use_cache=False).logits[0, -1].log_softmax(-1).max().item()]
