"""Requests as calls of `generate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvcheck import Query
from kvcheck.ext import N_TOP, Options
from kvcheck.ext.scripted import CHECK_ANSWER, Caller, Dialect, Kept, Program
from kvcheck.targets.transformers.loading import Loaded

_SINGLE_PASS = """\
def single_pass(tokens):
    return model(torch.tensor([tokens]), use_cache=True).logits[0].log_softmax(-1).cpu().numpy()
"""
_GENERATE = f'''\
def generate(prompts, **arguments):
    """Its output; and for each sequence, each new token with its logprob and the highest ones."""
    width = max(map(len, prompts))
    output = model.generate(
        torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
        pad_token_id=0,
        eos_token_id=model.config.get_text_config().vocab_size,  # which never comes
        return_dict_in_generate=True,
        output_logits=True,
        disable_compile=True,
        **arguments,
    )
    answers = []
    for i, tokens in enumerate(output.sequences[:, width:].tolist()):
        beams = output.beam_indices[i] if "beam_indices" in output else [i] * len(tokens)
        rows = [step[beam].log_softmax(-1) for step, beam in zip(output.logits, beams)]
        answers.append([(t, row[t].item(), tuple(row.topk({N_TOP}).values.tolist())) for t, row in zip(tokens, rows)])
    return output, answers
'''


def _with_generate(loaded: Loaded) -> Dialect:
    definitions = {"single_pass": _SINGLE_PASS, "check_answer": CHECK_ANSWER, "generate": _GENERATE}
    return replace(loaded.dialect, definitions=definitions)


class GenerateCaller(Caller):
    def __init__(self, loaded: Loaded, draft: Any, options: Options) -> None:
        super().__init__(Program(_with_generate(loaded), model=loaded.model, draft=draft))
        self._loaded, self._options = loaded, options

    def _may_join(self, batch: Sequence[Query], query: Query) -> bool:
        first = batch[0]
        is_alike = (query.n, query.seed, query.cache) == (first.n, first.seed, first.cache)
        fits = max(len(each.prompt) for each in (*batch, query)) + max(each.max_tokens for each in (*batch, query))
        can_pad = self._loaded.can_pad or len(query.prompt) == len(first.prompt)
        return is_alike and can_pad and len(batch) < self._options["n_seq_max"] and fits <= self._options["n_ctx"]

    def _generate(self, batch: Sequence[Query]) -> list[int]:
        first, options = batch[0], self._options
        n_beams = max(options["num_beams"], 1 if first.seed is not None else first.n)
        is_single = len(batch) == first.n == n_beams == 1 and first.cache
        keeps = is_single and options["keep_cache"]
        kept = self._longest_kept(first) if keeps else None
        reused = self._set_prompts(batch, [kept] * len(batch))

        needed = [f"max_new_tokens={max(query.max_tokens for query in batch)}", f"use_cache={first.cache}"]
        if first.seed is not None:
            self.program.run(f"torch.manual_seed({first.seed})")
            needed.append("do_sample=True")
        if n_beams > 1:
            needed.append(f"num_beams={max(n_beams, first.n)}")
        if first.n > 1:
            needed.append(f"num_return_sequences={first.n}")
        optional = self._drafts() if is_single else []
        if first.cache:
            needed += self._cache(kept, keeps)
            optional += [f"prefill_chunk_size={options['n_ubatch']}"] if options["n_ubatch"] else []
        while optional and not self._is_accepted(_call(*needed, *optional)):
            optional.pop(0)
        if not optional:
            self.program.run(_call(*needed))

        if keeps and self.program.ask(f"output.get({self._loaded.keyword!r}) is not None"):
            self._keep(f"output.{self._loaded.keyword}", "output.sequences[0, :-1].tolist()")
        return reused

    def _drafts(self) -> list[str]:
        n = self._options["n_draft"]
        if self._options["draft"] == "model":
            self.program.run(
                f"draft.generation_config.update(num_assistant_tokens={n}, assistant_confidence_threshold=0)"
            )
            return ["assistant_model=draft"]
        return [f"prompt_lookup_num_tokens={n}"] if self._options["draft"] else []

    def _cache(self, kept: Kept | None, keeps: bool) -> list[str]:
        keyword, implementation = self._loaded.keyword, self._options["cache_implementation"]
        if kept:
            return [f"{keyword}=copy.deepcopy({kept.cache})"]
        if keeps and implementation == "static" and not self._loaded.makes_own_cache:  # with room for the next turn
            return [f"{keyword}=StaticCache(config=model.config, max_cache_len={2 * self._options['n_ctx']})"]
        return [f"cache_implementation={implementation!r}"] if implementation else []


def _call(*arguments: str) -> str:
    return f"output, answers = generate(prompts, {', '.join(arguments)})"
