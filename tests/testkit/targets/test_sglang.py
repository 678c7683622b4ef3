"""SGLang's scheduler, and its server. `ci/sglang` runs these in its environment."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Request, Reset, ServerOptions, Wait
from kvcheck.ext import Launched
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import SERVING

pytestmark = pytest.mark.needs("sglang")

PROMPT = tuple(range(1, 25))
TURNS = (Request("a", PROMPT, 2), Request("b", (7,), 2, after="a"), Wait())
EVICTING = tuple(op for i in range(3) for op in (Request(f"other {i}", (50 + i,) * 60), Wait()))
SMALL_POOL = {"n_spare_tokens": 0, "page_size": 4}


def run(ops, arch="llama", **options):
    pins = {"tied": True} if arch == "gemma3" else {}
    return kvcheck.run_case("sglang", Case(arch, tuple(ops), pins, ServerOptions(**options)))


def passed(ops, arch="llama", **options):
    outcome = run(ops, arch, **options)
    assert (outcome.failure, outcome.unsupported, outcome.sent) == (None, None, outcome.steps)
    return outcome


@pytest.mark.parametrize(
    ("arch", "options", "n_reused"),
    [
        ("llama", {}, 25),
        ("llama", {"page_size": 4, "n_batch": 8, "tree_core": "python"}, 24),
        ("gemma3", {"page_size": 2}, 24),
        ("gemma3", {"attention_backend": "triton"}, 25),
        ("lfm2", {}, 25),
        ("granitehybrid", {"n_ctx": 32}, 16),
    ],
)
def test_a_second_turn_is_a_hit_and_is_right(arch, options, n_reused):
    assert passed(TURNS, arch, **options).reused_by("b") == n_reused


def test_gemma2s_config_has_what_sglang_reads():
    outcome = kvcheck.run_case("sglang", Case("gemma2", TURNS, {"score_cap": 1e6}, ServerOptions()))
    assert (outcome.failure, outcome.unsupported, outcome.counts["hits"]) == (None, None, 1)


def test_a_sampled_answer_has_exact_logprobs_where_probabilities_are_too_small_for_float32():
    case = Case("lfm2", (Request("a", (106, 28, 17, 39, 63), seed=65),), {"head_dim": 64}, ServerOptions())
    outcome = kvcheck.run_case("sglang", case)
    assert (outcome.failure, outcome.unsupported) == (None, None)


def test_answers_that_outgrow_the_pool_are_retracted():
    both = (Request("a", tuple(range(30)), 20), Request("b", tuple(range(40, 70)), 20))
    assert passed(both, n_spare_tokens=0).counts["preemptions"] == 1


@pytest.mark.parametrize("kind", ["tree", "streaming"])
def test_a_session_is_sent_only_the_new_tokens(kind):
    assert passed(TURNS, sessions=kind).counts["continued sessions"] == 1


@pytest.mark.parametrize(
    ("options", "event"),
    [
        ({"hicache": "host"}, "restores"),
        ({"hicache": "host", "hicache_mem_layout": "layer_first"}, "restores"),
        ({"hicache": "file", "hicache_ratio": 1.5}, "restores from files"),
    ],
)
def test_what_was_evicted_comes_back_from_a_tier_until_a_reset(options, event):
    again = (Request("c", PROMPT), Wait(), Reset(), Request("d", PROMPT))
    outcome = passed((*TURNS, *EVICTING, *again), **SMALL_POOL, **options)
    assert (outcome.counts[event], outcome.reused_by("c"), outcome.reused_by("d")) == (1, 20, 0)


def test_adapters_are_applied_and_share_nothing():
    requests = [Request(name, PROMPT, adapter=name) for name in "pqr"]
    outcome = passed((*TURNS, *requests, Request("again", (1,), after="p", adapter="p")), max_device_loras=2)
    assert [outcome.reused_by(id) for id in ("p", "q", "r", "again")] == [0, 0, 0, 24]


@pytest.mark.parametrize("draft", ["chain", "tree"])
def test_drafts_are_rejected_without_a_trace(draft):
    assert passed([Request("a", (1, 2, 3), 5)], draft=draft, n_ctx=16).counts["rejected drafts"] > 0


@pytest.mark.parametrize(("arch", "reason"), [("jamba", "no SGlang implementation"), ("qwen3next", "float32")])
def test_what_cannot_run_is_skipped_with_its_reason(arch, reason):
    assert reason in run(TURNS, arch).unsupported


def test_a_fault_in_a_replacement_is_not_put_down_to_the_engine(monkeypatch):
    passed(TURNS)
    pool = sys.modules["sglang.srt.mem_cache.pool_host.mha"]
    store = pool.transfer_kv_all_layer_direct_lf_pf
    monkeypatch.setattr(pool, "transfer_kv_all_layer_direct_lf_pf", lambda **given: store(**given | {"page_size": 0}))
    outcome = run((*TURNS, *EVICTING), hicache="host", **SMALL_POOL)
    assert (outcome.failure, "than kvcheck replaces" in outcome.unsupported) == (None, True)


def test_short_cases_leave_the_slow_backends_to_drawn_ones():
    target = kvcheck.load_target("sglang")
    tours = SERVING.tours(target, SERVING.survey(target, Recipe("llama")).blank, {})
    varied = {name for tour in tours for name in tour.setup.context.changed()}
    assert ({"page_size", "hicache", "sessions"} - varied, varied & {"attention_backend", "draft"}) == (set(), set())


def test_the_openai_target_passes_on_its_server_with_several_completions(tmp_path):
    kvcheck.tiny_model("llama").save(model := tmp_path / "model")
    command = [sys.executable, str(Path(__file__).parents[1] / "sglang_server.py"), str(model)]
    with contextlib.closing(Launched(command, listening=r"ready at (\S+)\n")) as server:
        line = f"run --target openai --url {server.url}/v1 --model {model} --examples 2 --stages drawn --verbose"
        done = subprocess.run(
            [sys.executable, "-m", "kvcheck", *line.split()], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "takes no n" not in done.stdout
