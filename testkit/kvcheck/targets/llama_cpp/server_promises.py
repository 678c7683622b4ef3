"""What llama-server is sure to reuse, by its choice of a slot, its checkpoints, its RAM cache and its slot files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvcheck import AnyModel, RestoreSlot, SaveSlot
from kvcheck.ext import Answer, Options, Promise, Source, common_length
from kvcheck.targets.llama_cpp.server_help import Help

_BEFORE_THE_END = 68
"""A checkpoint is taken 4 tokens before a prompt's end. Older builds take none within 64 tokens of the last."""
LEVERS = {
    "swa_full": (True,),
    "cache_ram": (None,),
    "ctx_checkpoints": (None,),
    "kv_unified": (False,),
    "cache_idle_slots": (False,),
    "slot_prompt_similarity": (0.5, 0.9),
    "n_seq_max": (1, 2),
    "n_ubatch": (32,),
    "checkpoint_every_n_tokens": (32,),
    "checkpoint_min_step": (32,),
}


@dataclass(frozen=True)
class Promises:
    model: AnyModel
    options: Options
    help: Help

    def __iter__(self) -> Iterator[Promise]:
        if self.options["context_shift"]:  # a slot may no longer hold the text that it was sent
            return
        yield Promise("it goes on from the previous request", self._past_the_window(self._previous))
        if self.help.spelling("--ctx-checkpoints") and self.options["ctx_checkpoints"] is None and not self._can_rewind:
            yield Promise("it keeps a checkpoint near the end of the previous prompt", self._checkpoint)
        yield Promise("it finds a conversation again in its RAM cache", self._past_the_window(self._ram_cache))
        yield Promise("it finds a conversation again in a slot's file", self._past_the_window(self._slot_file))
        if self.model.memory_spec.windows:
            yield Promise("it goes on from a text that is shorter than its window", self._in_any_way)

    def _past_the_window(self, n_tokens: Callable[[Source], int]) -> Callable[[Source], int]:
        """The server treats a shorter text in a way of its own."""
        window = max((each.size for each in self.model.memory_spec.windows), default=0)
        return lambda source: n_tokens(source) if source.n_computed >= window else 0

    def _in_any_way(self, source: Source) -> int:
        return max(self._previous(source), self._ram_cache(source), self._slot_file(source))

    @property
    def _can_rewind(self) -> bool:
        return self.model.memory_spec.kind in ("kv", "sparse")

    def _held(self, source: Source) -> int:
        """In a slot that has the earlier request's tokens."""
        return source.n_shared if self._can_rewind or source.goes_on else 0

    def _previous(self, source: Source) -> int:
        return self._held(source) if not source.since and self._gets_its_slot(source) else 0

    def _checkpoint(self, source: Source) -> int:
        is_due = not source.since and source.has_the_prompt and self._gets_its_slot(source)
        return source.n_prompt - _BEFORE_THE_END if is_due else 0

    def _ram_cache(self, source: Source) -> int:
        """A slot is saved before an unrelated request takes it. For a related one, nothing is saved or looked up."""
        others = source.requests_since
        are_unrelated = all(not _n_common(each, source.query.prompt) and each.query.n == 1 for each in others)
        are_in_turn = len(others) == len(source.since) and not any(each.alongside for each in others)
        are_free = all(each.query.slot is None for each in (source.earlier, *others))
        is_due = source.goes_on and are_unrelated and are_in_turn and are_free and self._gets_its_slot(source)
        return source.n_shared if is_due and others and self.options.get("cache_ram", 0) is None else 0

    def _slot_file(self, source: Source) -> int:
        match source.since:
            case [SaveSlot(saved, file), *between, RestoreSlot(slot, restored)] if file == restored:
                is_intact = not any(isinstance(each, SaveSlot) and each.file == file for each in between)
                if is_intact and (saved, slot) == (source.earlier.query.slot, source.query.slot):
                    return self._held(source)
        return 0

    def _gets_its_slot(self, source: Source) -> bool:
        """The slot with the longest common prefix is taken, if that is a large enough share of the prompt."""
        query, similarity = source.query, self.options["slot_prompt_similarity"]
        if query.slot is not None:
            return query.slot == source.earlier.query.slot
        others = [each for each in source.all_requests if each is not source.earlier]
        is_nearest = self._can_rewind or all(_n_common(each, query.prompt) < source.n_shared for each in others)
        if similarity is None:
            similarity = float(self.help.says("--slot-prompt-similarity", r"default: (\d\.\d+)") or 1)
        whole = len(query.prompt)
        if "cache_ram" not in self.options:  # such builds take the share of the slot's text
            whole = max(whole, len(source.earlier.text()))
        return is_nearest and source.n_shared > (similarity or 1) * whole + 1


def _n_common(answer: Answer, prompt: tuple[int, ...]) -> int:
    return max(common_length(answer.text(i), prompt) for i in range(answer.query.n))
