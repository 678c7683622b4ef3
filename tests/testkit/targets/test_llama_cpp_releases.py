"""Builds older than the pinned one. Their flags, defaults and replies differ, and are found by asking them."""

import json

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Wait

pytestmark = pytest.mark.needs("older-llama.cpp", "llama.cpp")


@pytest.fixture(scope="module")
def oldest(older_llama_cpp):
    return kvcheck.load_target("llama-server", lib=str(older_llama_cpp["6191"]))


@pytest.mark.parametrize(
    "options", [{}, {"flash_attn": True, "cache_type": "f16"}, {"n_seq_max": 3, "kv_unified": False}], ids=str
)
def test_the_oldest_server_reuses_a_turn_and_fills_its_slot(oldest, options):
    ops = Request("a", tuple(range(9)), 3), Wait(), Request("b", (7,), 3, after="a"), Wait()
    outcome = kvcheck.run_case(oldest, Case("llama", ops, context=ServerOptions(**options)))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.served[1].reused == 11
    assert outcome.served[2].n_prompt == (95 if "n_seq_max" in options else 255)


def test_what_a_build_lacks_is_left_out_and_named(oldest):
    model = kvcheck.tiny_model("llama")
    menu = oldest.options(model)
    features = oldest.features(model, {name: values[0] for name, values in menu.items()})
    assert "cache_ram" not in menu
    assert "n" not in features.fields
    assert {"cache_ram (not in this build)", "n_cmpl (not in this build)"} <= set(features.untried)


def test_a_refusal_in_the_old_form_is_a_refusal(oldest):
    ops = Request("a", (1, 2, 3), 8), Wait()
    outcome = kvcheck.run_case(oldest, Case("mamba2", ops, context=ServerOptions(draft="model")))
    assert outcome.failure.kind is Kind.WRONG_REFUSAL


def test_a_hit_that_an_older_build_loses_is_a_finding(command, tmp_path, older_llama_cpp):
    ops = Request("a", tuple(range(1, 21))), Wait(), Request("b", (1, 2, 3, 4, 5, 6, 99)), Wait()
    kvcheck.save_case(Case("gemma3", ops, {"window": 8}, ServerOptions(n_seq_max=1, swa_full=True)), "case.json")
    builds = f"--lib {older_llama_cpp['8646']} --baseline-lib {kvcheck.load_target('llama-server').build.library}"
    assert command(f"replay case.json --target llama-server {builds} --json report.json").exit_code == 1
    [finding] = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["findings"]
    assert (finding["kind"], finding["allowed"], finding["confirmed"]) == ("lost hit", 6, True)
