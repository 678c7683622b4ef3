"""These need the Python that ci/install-vllm-engine prints, and a process without the `vllm` target."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Wait
from kvcheck.ext import Client, options_of
from kvcheck.findings.known import load_known
from tools import hold_vllm

pytestmark = pytest.mark.needs("vllm-engine")
ROOT = Path(__file__).parents[3]
PADDED = ROOT / "findings" / "vllm" / "one-token-prompt-is-padded.json"
TEXT, OTHER = tuple(range(1, 19)), tuple(range(40, 71))
EVICTED = (Request("a", TEXT), Wait(), Request("b", OTHER), Wait(), Request("c", TEXT, 2))


@pytest.fixture(scope="module")
def target():
    """In this process, so that vLLM is imported once."""
    target = kvcheck.load_target("vllm-engine")
    target.isolated = False
    target.before_fork()
    return target


@pytest.fixture(scope="module")
def runs(target):
    """By name: a case and its outcome."""
    hybrid = {"d_state": 4, "n_head_kv": 4, "n_expert": 0, "n_ssm_head": 2}
    turns = (Request("a", TEXT, 2), Wait(), Request("b", (7,), 2, after="a", n=2))
    cases = {
        "turns": Case("granitehybrid", turns, hybrid, ServerOptions()),
        "evicted": Case("llama", EVICTED, context=ServerOptions(n_spare_blocks=0, offload="native")),
        "padded": kvcheck.load_case(PADDED),
    }
    return {name: (case, kvcheck.run_case(target, case)) for name, case in cases.items()}


@pytest.mark.parametrize(("name", "reused", "n_judged"), [("turns", [0, 16, 0], 7), ("evicted", [0, 0, 16, 0], 5)])
def test_a_hit_from_the_pool_or_the_host_gives_the_oracles_logprobs(runs, name, reused, n_judged):
    _, outcome = runs[name]
    assert (outcome.failure, outcome.unsupported, outcome.other_arithmetic) == (None, None, None)
    assert ([each.reused for each in outcome.served], outcome.tally.n_decodes) == (reused, n_judged)


def test_a_finding_of_the_stand_ins_is_wrong_output_here_and_is_known(runs):
    case, outcome = runs["padded"]
    entries = [each for each in load_known(ROOT / "known" / "vllm-engine-0.36.0.toml") if each.case == case]
    assert outcome.failure.kind is Kind.WRONG_LOGITS
    assert [each.pattern.fits(case, outcome) for each in entries] == [True]


def test_the_stand_in_gives_the_same_verdicts_and_reuses_as_much(target, runs):
    cases = [hold_vllm.spelled_out(target, case) for case, _ in runs.values()]
    assert hold_vllm.on_the_stand_in(cases) == [hold_vllm.summary(outcome) for _, outcome in runs.values()]


def test_a_reproducer_is_short_and_needs_only_vllm(target, runs, tmp_path):
    target.reproducer(*runs["padded"], tmp_path)
    assert len((tmp_path / "reproduce.py").read_text(encoding="utf-8").splitlines()) < 100
    code = "import sys; sys.modules.update(kvcheck=None, kvengine=None); import reproduce"
    alone = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "AssertionError: token 2 has logprobs" in alone.stderr


def test_an_image_is_read_as_its_patches_and_another_picture_is_no_hit(target):
    from kvcheck.targets.vllm_engine.seeing import patches_of

    options = options_of(target, Case("llama", (), context=ServerOptions(takes_images=True)))
    with contextlib.closing(target.start(kvcheck.tiny_model("llama"), options)) as server:
        client = Client(server)
        for id, picture in {"first": 0, "other": 1, "again": 1}.items():
            client.request(id, TEXT, images=((2, 6, picture),))
            client.wait()
        client.request("spelled", (*TEXT[:2], *patches_of(1, 6), *TEXT[8:]))
        client.wait()
    first, other, again, spelled = (each.completions[0][0].top for each in client.answers.values())
    assert [each.reused for each in client.answers.values()] == [0, 0, 16, 0]
    assert other == pytest.approx(spelled, abs=1e-5) == again
    assert first != pytest.approx(other, abs=1e-2)


@pytest.mark.parametrize("name", ["image-longer-than-a-chunk", "whole-prefill-with-an-image"])
def test_a_request_with_an_image_hangs_here_as_on_the_stand_in(target, name):
    assert kvcheck.run_case(target, kvcheck.load_case(PADDED.with_stem(name))).failure.kind is Kind.HANG


def test_a_lost_hit_is_caught(target, monkeypatch):
    place = "vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator.cache_blocks"
    monkeypatch.setattr(place, lambda *arguments: None)
    case = Case("llama", (Request("a", TEXT), Wait(), Request("b", TEXT)), context=ServerOptions())
    assert kvcheck.run_case(target, case).failure.kind is Kind.LOST_HIT


def test_a_configuration_that_vllm_never_has_is_skipped(target, runs):
    case, _ = runs["turns"]
    small_blocks = dataclasses.replace(case, context=ServerOptions(block_size=2))
    assert "multiples of 16" in kvcheck.run_case(target, small_blocks).unsupported
    large_states = dataclasses.replace(case, model={"n_expert": 0})
    assert "vLLM raises block_size to 48" in kvcheck.run_case(target, large_states).unsupported
    past_its_yarn = Case("llama", (Request("a", TEXT),), {"rope_scaling": "yarn"}, ServerOptions(n_ctx=96))
    assert "ends at 64 positions" in kvcheck.run_case(target, past_its_yarn).unsupported


@pytest.fixture
def served(tmp_path):
    """The address of vLLM's own server, with a tiny llama."""
    kvcheck.tiny_model("llama").save(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128 --block-size 16"
    command = [sys.executable, "-m", "kvcheck.targets.vllm_engine", "serve", "model", *flags.split()]
    command += ["--enable-prompt-tokens-details", "--gpu-memory-utilization", "0.1"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log, start_new_session=True)
    try:
        for _ in range(600):
            if "Application startup complete" in (text := (tmp_path / "log").read_text(encoding="utf-8")):
                break
            assert process.poll() is None, text
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_openai_target_judges_vllms_own_server(served, tmp_path):
    turns = (Request("a", TEXT), Wait(), Request("b", (7,), 2, after="a"), Wait(), Request("c", TEXT, n=2))
    case = Case("llama", turns, {"path": str(tmp_path / "model")}, ServerOptions(n_ctx=32, cache_type="f32"))
    outcome = kvcheck.run_case(kvcheck.load_target("openai", url=served), case)
    assert (outcome.failure, outcome.unsupported, outcome.other_arithmetic) == (None, None, None)
    assert (outcome.served[1].reused, outcome.tally.n_decodes) == (16, 6)
