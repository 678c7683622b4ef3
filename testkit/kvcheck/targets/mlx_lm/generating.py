"""Requests as calls of `generate_step`, `speculative_generate_step` and `batch_generate`."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvcheck import Query
from kvcheck.ext import N_TOP, Options
from kvcheck.ext.scripted import CHECK_ANSWER, Caller, Dialect, Program

_LOOPS = ("batch_generate", "generate_step", "speculative_generate_step")
_TEXT = "prompts[0] + [token for token, _, _ in answers[0]]"
_DEFINITIONS = {
    "logprobs_of": """\
def logprobs_of(logits):
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
""",
    "single_pass": """\
def single_pass(tokens):
    return logprobs_of(model(mx.array([tokens]), cache=make_prompt_cache(model))[0])
""",
    "check_answer": CHECK_ANSWER,
    "scored": f'''\
def scored(steps):
    """Each token with its logprob and the highest ones."""
    rows = [(token, np.array(row).ravel()) for token, row, *_ in steps]
    return [(token, float(row[token]), tuple(np.sort(row)[::-1][:{N_TOP}].tolist())) for token, row in rows]
''',
    "without_a_cache": """\
def without_a_cache(tokens, n):
    for _ in range(n):
        row = logprobs_of(model(mx.array([tokens]))[0, -1])
        tokens = [*tokens, int(row.argmax())]
        yield tokens[-1], row
""",
    "n_held": '''\
def n_held(cache):
    """After drafts, it holds the last token only if that was one of them."""
    parts = [part for layer in cache[: len(model.layers)] for part in getattr(layer, "caches", [layer])]
    return max(getattr(part, "offset", 0) for part in parts) or None
''',
    "Ids": '''\
class Ids:
    """A tokenizer that leaves tokens as they are, and ends no answer."""

    eos_token_ids = {2**31 - 1}
    decode = list
''',
    "batched": """\
def batched(response):
    logprobs = getattr(response, "logprobs", None) or [[None] * len(tokens) for tokens in response.texts]
    return [[(token, logprob, ()) for token, logprob in zip(*each)] for each in zip(response.texts, logprobs)]
""",
}


def _with_loops(dialect: Dialect) -> Dialect:
    imports = {name: f"from mlx_lm.generate import {name}" for name in _LOOPS}
    imports["make_sampler"] = "from mlx_lm.sample_utils import make_sampler"
    return replace(dialect, imports={**dialect.imports, **imports}, definitions=_DEFINITIONS)


def batches_give_logprobs() -> bool:
    from mlx_lm import batch_generate

    return "return_logprobs" in inspect.signature(batch_generate).parameters


class MlxCaller(Caller):
    def __init__(self, dialect: Dialect, module: Any, draft: Any, options: Options) -> None:
        super().__init__(Program(_with_loops(dialect), model=module, draft=draft))
        self._options, self._drafts = options, draft is not None
        can_merge = self.program.ask('all(hasattr(layer, "merge") for layer in make_prompt_cache(model))')
        self._batches = options["n_seq_max"] > 1 and can_merge and not self._drafts

    def _may_join(self, batch: Sequence[Query], query: Query) -> bool:
        are_plain = all(each.cache and each.seed is None for each in (*batch, query))
        return self._batches and are_plain and len(batch) < self._options["n_seq_max"]

    def _generate(self, batch: Sequence[Query]) -> list[int]:
        sources = [self._longest_kept(query) for query in batch]
        reused = self._set_prompts(batch, sources)
        if not batch[0].cache:
            self.program.run(f"answers = [scored(without_a_cache(prompts[0], {batch[0].max_tokens}))]")
            return reused
        caches = [f"copy.deepcopy({kept.cache})" if kept else "make_prompt_cache(model)" for kept in sources]
        rests = [str(list(query.prompt[n:])) for query, n in zip(batch, reused, strict=True)]
        if len(batch) > 1:
            self._together(batch, rests, caches)
        else:
            self._alone(batch[0], rests[0], caches[0], is_new=not reused[0])
        return reused

    def _alone(self, query: Query, rest: str, cache: str, *, is_new: bool) -> None:
        arguments = f"max_tokens={query.max_tokens}, prompt_cache=cache, prefill_step_size={self._options['n_ubatch']}"
        if query.seed is not None:
            self.program.run(f"mx.random.seed({query.seed})")
            arguments += ", sampler=make_sampler(1.0)"
        if self._drafts:
            self.program.run(f"cache = {cache} + make_prompt_cache(draft)" if is_new else f"cache = {cache}")
            drafts = f"draft, num_draft_tokens={self._options['n_draft']}"
            steps = f"speculative_generate_step(mx.array({rest}), model, {drafts}, {arguments})"
            if self._is_accepted(f"answers = [scored({steps})]"):
                self._keep("cache", f"({_TEXT})[: n_held(cache)]")
            else:
                self._plainly(rest, cache if is_new else f"{cache}[: len(model.layers)]", arguments)
        else:
            self._plainly(rest, cache, arguments)
            self._keep("cache", _TEXT)

    def _plainly(self, rest: str, cache: str, arguments: str) -> None:
        self.program.run(f"cache = {cache}")
        self.program.run(f"answers = [scored(generate_step(mx.array({rest}), model, {arguments}))]")

    def _together(self, batch: Sequence[Query], rests: Sequence[str], caches: Sequence[str]) -> None:
        options = self._options
        arguments = [
            f"[{', '.join(rests)}]",
            f"prompt_caches=[{', '.join(caches)}]",
            f"max_tokens={[query.max_tokens for query in batch]}",
            f"prefill_step_size={options['n_ubatch']}",
            f"prefill_batch_size={options['prefill_batch_size']}",
            f"completion_batch_size={options['completion_batch_size']}",
            "return_prompt_caches=True",
            *(["return_logprobs=True"] if batches_give_logprobs() else []),
        ]
        self.program.run(f"response = batch_generate(model, Ids, {', '.join(arguments)})")
        self.program.run("answers = batched(response)")
        for i in range(len(batch)):
            self._keep(f"response.caches[{i}]", f"prompts[{i}] + response.texts[{i}]")
