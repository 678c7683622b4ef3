"""The engines' own loops: transformers' `generate`, and mlx-lm's three."""

import dataclasses
import functools
import runpy

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Wait

TRANSFORMERS, MLX = "transformers-generate", "mlx-lm-generate"
NEEDS = {TRANSFORMERS: pytest.mark.needs("transformers"), MLX: pytest.mark.needs("mlx-lm")}
FIRST = Request("a", (1, 2, 3, 1, 2), 4)
TURNS = (FIRST, Wait(), Request("b", (7, 8), 3, after="a"))
TOGETHER = (FIRST, Request("b", (9, 8), 2), Wait(), Request("c", (5,), 2, after="b"), Request("d", (6, 7), 3))


def on(name, *values):
    return pytest.param(name, *values, marks=NEEDS[name], id=f"{name}-{values[-1]}")


def run(name, ops, arch="llama", **options):
    return kvcheck.run_case(name, Case(arch, ops, context=ServerOptions(**options)))


@pytest.mark.parametrize(
    ("name", "ops", "options", "call"),
    [
        on(TRANSFORMERS, TURNS, {}, "copy.deepcopy(cache0)"),
        on(TRANSFORMERS, TURNS, {"cache_implementation": "static"}, "StaticCache("),
        on(TRANSFORMERS, TOGETHER, {"cache_implementation": "static"}, "cache_implementation='static'"),
        on(TRANSFORMERS, (Request("a", (1, 2), 4, n=2),), {"num_beams": 3}, "num_beams=3, num_return_sequences=2"),
        on(TRANSFORMERS, (Request("a", (1, 2), 4, n=2, seed=1),), {}, "do_sample=True"),
        on(TRANSFORMERS, (FIRST,), {"draft": "model"}, "assistant_model=draft"),
        on(TRANSFORMERS, (FIRST,), {"draft": "ngram"}, "prompt_lookup_num_tokens=3"),
        on(TRANSFORMERS, TURNS, {"n_ubatch": 3}, "prefill_chunk_size=3"),
        on(TRANSFORMERS, (dataclasses.replace(FIRST, cache=False),), {}, "use_cache=False"),
        on(MLX, TURNS, {"n_ubatch": 3}, "copy.deepcopy(cache0)"),
        on(MLX, TOGETHER, {}, "response.caches[1]"),
        on(MLX, TURNS, {"n_draft": 3}, "speculative_generate_step("),
        on(MLX, (dataclasses.replace(FIRST, cache=False),), {}, "without_a_cache(prompts[0], 4)"),
    ],
)
def test_requests_become_calls_of_the_loop_and_their_program_passes(name, ops, options, call, tmp_path, capsys):
    target, case = kvcheck.load_target(name), Case("llama", ops, context=ServerOptions(**options))
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.unsupported, outcome.counts["refusals"]) == (None, None, 0)
    target.reproducer(case, outcome, tmp_path)
    assert call in (tmp_path / "reproduce.py").read_text(encoding="utf-8")
    runpy.run_path(str(tmp_path / "reproduce.py"), run_name="__main__")
    assert "no fault shows" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "reused"), [on(TRANSFORMERS, 8), on(MLX, 9)])
def test_the_next_turn_gets_the_cache(name, reused):
    assert [each.reused for each in run(name, TURNS).served[:2]] == [0, reused]


@NEEDS[MLX]
def test_a_stated_refusal_passes_and_the_request_is_made_without():
    outcome = run(MLX, (FIRST,), "mamba2", n_draft=3)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.counts["refusals"]


@NEEDS[MLX]
def test_to_accept_drafts_that_cannot_be_taken_back_is_the_fault(monkeypatch):
    monkeypatch.setattr("mlx_lm.models.cache.ArraysCache.is_trimmable", lambda self: True)
    monkeypatch.setattr("mlx_lm.models.cache.ArraysCache.trim", lambda self, n: n, raising=False)
    assert run(MLX, (dataclasses.replace(FIRST, max_tokens=8),), "mamba2", n_draft=3).failure.kind is Kind.WRONG_LOGITS


@NEEDS[TRANSFORMERS]
def test_an_error_that_refuses_nothing_is_a_finding(monkeypatch):
    def crop(self, n):
        raise ValueError("the sizes do not match")

    monkeypatch.setattr("transformers.DynamicCache.crop", crop)
    assert run(TRANSFORMERS, (FIRST,), draft="ngram").failure.kind is Kind.EXCEPTION


@NEEDS[TRANSFORMERS]
def test_beams_that_keep_their_old_rows_are_caught(monkeypatch):
    monkeypatch.setattr("transformers.DynamicCache.reorder_cache", lambda self, beams: None)
    assert run(TRANSFORMERS, (Request("a", (1, 2), 6),), num_beams=3).failure.kind is Kind.WRONG_LOGITS


@NEEDS[TRANSFORMERS]
def test_a_pass_that_is_wrong_only_without_a_cache_is_a_finding(monkeypatch):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def skewed(self, input_ids=None, use_cache=None, **arguments):
        output = forward(self, input_ids, use_cache=use_cache, **arguments)
        output.logits = output.logits if use_cache else 1.1 * output.logits
        return output

    assert run(TRANSFORMERS, TURNS).failure is None
    monkeypatch.setattr(LlamaForCausalLM, "forward", functools.wraps(forward)(skewed))
    outcome = run(TRANSFORMERS, (dataclasses.replace(FIRST, cache=False),))
    assert (outcome.failure.kind, outcome.other_arithmetic) == (Kind.WRONG_LOGITS, None)


@pytest.mark.parametrize(
    ("name", "arch", "options"), [on(TRANSFORMERS, "llama", {"draft": "ngram"}), on(MLX, "gemma3", {"n_draft": 3})]
)
def test_the_program_of_a_real_fault_fails(name, arch, options, tmp_path):
    ops = (dataclasses.replace(FIRST, max_tokens=10), *TURNS[1:])
    target, case = kvcheck.load_target(name), Case(arch, ops, context=ServerOptions(**options))
    target.reproducer(case, kvcheck.run_case(target, case), tmp_path)
    with pytest.raises(AssertionError, match="has logprobs"):
        runpy.run_path(str(tmp_path / "reproduce.py"), run_name="__main__")


@pytest.mark.parametrize(("name", "devices"), [on(TRANSFORMERS, "cpu"), on(MLX, "cpu")])
def test_a_device_that_is_not_here_is_refused_by_name(name, devices):
    with pytest.raises(kvcheck.UsageError, match=f"unknown backend 'abacus'; here it has {devices}"):
        kvcheck.load_target(name, backend="abacus")
