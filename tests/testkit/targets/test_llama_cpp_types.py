"""Every type of cache that llama.cpp takes, in the library and in the server."""

import subprocess
from dataclasses import replace

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, Feed, Load, Request, Save, SeqCp, SeqRm, ServerOptions, Wait
from kvcheck.cases.control import Control
from kvcheck.cases.outcome import Occasion

pytestmark = pytest.mark.needs("llama.cpp")

PROMPT = Decode((Feed((0,), tuple(37 * i % 251 for i in range(24))),))
TYPES = ("bf16", "q8_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "q4_0")


@pytest.fixture(scope="module")
def target():
    return kvcheck.load_target("llama.cpp")


def case_of(*ops, **options):
    return Case("llama", (PROMPT, *ops), {"head_dim": 32}, ContextOptions(**options))


@pytest.mark.parametrize(
    "options",
    [*({"cache_type": name, "flash_attn": True} for name in TYPES), {"cache_type": "q8_0", "cache_type_v": "q4_0"}],
    ids=str,
)
def test_a_copy_a_restore_and_a_rewind_agree_with_their_own_routes(target, options):
    outcome = kvcheck.run_case(target, case_of(SeqCp(0, 1), Save(0), SeqRm(0, 20), Load(2), **options))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.checks[Occasion("routes")] == 30
    assert outcome.tally.error > 1e-3  # so the type did reach the cache


def test_values_are_rounded_by_their_own_type(target):
    errors = [kvcheck.run_case(target, case_of(cache_type_v=name)).tally.error for name in ("f16", "q8_0", "q4_0")]
    assert 4 * errors[0] < errors[1] < errors[2] / 4


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_one_token_of_24_that_is_not_removed_shows(target, cache_type):
    case = case_of(SeqRm(0, 11, 12), cache_type=cache_type, flash_attn=True)
    assert kvcheck.run_case(target, case).failure is None
    assert kvcheck.run_case(target, replace(case, control=Control.REMOVAL)).failure.kind == "wrong logits"


@pytest.mark.needs("cc")
def test_a_fault_that_only_the_second_look_sees_has_a_program(target, tmp_path):
    if target.version != "9222":
        pytest.skip("the fault is one of build 9222")
    case = case_of(Save(0, device=True), SeqRm(0), Decode((Feed((0,), (9,) * 24),)), Load(0), cache_type="q4_0")
    outcome = kvcheck.run_case(target, case)
    assert outcome.failure.by_own_route
    command = target.reproducer(case, outcome, tmp_path)
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert 'expected distance("the fresh context"' in done.stdout


def test_a_type_that_the_build_lacks_is_skipped(target):
    assert "f8_e4m3" in kvcheck.run_case(target, case_of(cache_type="f8_e4m3")).unsupported


@pytest.mark.parametrize("options", [{"cache_type": "q4_0"}, {"cache_type": "q8_0", "cache_type_v": "q5_1"}], ids=str)
def test_the_server_reuses_a_quantised_cache(options):
    ops = Request("a", tuple(range(9)), 3), Wait(), Request("b", (7,), 3, after="a"), Wait()
    outcome = kvcheck.run_case("llama-server", Case("llama", ops, {"head_dim": 32}, ServerOptions(**options)))
    assert (outcome.failure, outcome.unsupported, outcome.served[1].reused) == (None, None, 11)
    assert outcome.tally.error > 1e-2
