"""Neither the test of a model's arithmetic nor the measured tolerance may excuse a fault of the cache."""

import dataclasses

import numpy as np
import pytest

import kvcheck
from kvcheck import (
    Arithmetic,
    Case,
    ContextOptions,
    Decode,
    Feed,
    Kind,
    Request,
    ServerOptions,
    Wait,
    check,
    find_faults,
)
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.texts import entries
from kvcheck.oracle.tolerance import relative_errors
from kvengine import Batch, Context, Model
from tests.testkit import adapters
from tools.drawing import drawn_case

PROMPT = Decode((Feed((0,), tuple(range(5, 30))),))


def test_a_cache_that_forgets_is_a_finding_without_forward():
    result = find_faults(adapters.Forgetful(), "llama", examples=10, max_findings=1)
    [finding] = result.findings
    assert (finding.failure.pos, finding.failure.cause) == (16, "missing token")
    assert not result.unsupported


def test_other_arithmetic_is_judged_by_self_replay_and_the_report_says_so(command):
    done = command("run llama --examples 3 --target tests.testkit.adapters:OtherArithmetic")
    assert (done.exit_code, "(some cases of llama)" in " ".join(done.output.split())) == (0, True)


@pytest.mark.parametrize("scaling", ["yarn", "llama3"])
def test_the_setting_that_the_target_computes_differently_is_named(scaling):
    result = check(adapters.IgnoresRopeScaling(), "llama", examples=3, rope_scaling=scaling, cache_type="f32")
    assert set(result.other_arithmetic) == {("rope_scaling",)}


def test_a_fault_is_still_caught_where_the_arithmetic_differs():
    class Both(adapters.OtherArithmetic):
        def open(self, model, options):
            adapters.DivideDoesNothingRight().damage(session := super().open(model, options))
            return session

    outcome = kvcheck.replay(Case("llama", (PROMPT, kvcheck.SeqDiv(0, 2))), Both())
    assert (outcome.failure.kind, outcome.other_arithmetic) == (Kind.WRONG_LOGITS, ())


class Noisy(adapters.Opaque):
    """Every row is off by `noise`, and those from position 1 on by `fault` too."""

    def __init__(self, noise, fault, rounding="f32"):
        super().__init__()
        self.noise, self.fault, self.rounding = noise, fault, rounding

    def capabilities(self, model, options):
        arithmetic = Arithmetic(self.rounding)
        return dataclasses.replace(super().capabilities(model, options), arithmetic=arithmetic, shares_arithmetic=True)

    def damage(self, session):
        decode = session.decode
        session.decode = lambda b: decode(b) * (1 + self.noise + self.fault * (np.array(b.positions) > 0))[:, None]


def test_a_tiny_model_is_held_as_tightly_from_a_file(tiny_model_path):
    result = check("engine", "mamba2", path=tiny_model_path("mamba2"), examples=3, jobs=2)
    assert 2e-5 <= result.tally.tolerance < 4e-5  # shifts add to it
    case = Case("mamba2", (PROMPT,), {"path": tiny_model_path("mamba2")})
    assert kvcheck.run_case(Noisy(0, 3e-4), case).failure.allowed < 1e-4


def test_weights_that_magnify_rounding_get_the_tolerance_that_they_need(tmp_path):
    tiny = kvcheck.tiny_model("llama", n_layer=4)
    gains = {name: np.float32(10 if "attn_q" in name or "attn_k" in name else 1) for name in tiny.weights}
    Model(tiny.architecture, tiny.hparams, lambda w: tiny.weights[w.name] * gains[w.name]).save(tmp_path / "a.gguf")
    outcome = kvcheck.replay(Case("llama", (PROMPT,), {"path": tmp_path / "a.gguf"}))
    assert outcome.failure is None
    model, tokens = Model.load(tmp_path / "a.gguf"), PROMPT.feeds[0].tokens
    wanted = reference_logits(model, (), entries(tokens, 0))
    assert relative_errors(Context(model).decode(Batch.of({0: tokens})), wanted).max() > 2e-5  # so they do need it


def test_rounding_that_adds_up_on_a_repeated_token_is_no_finding():
    model, tokens = kvcheck.tiny_model("granitehybrid"), (1,) * 257
    case = Case("granitehybrid", (Decode((Feed((0,), tokens),)),), context=ContextOptions(n_ctx=512))
    assert kvcheck.replay(case).failure is None
    wanted = reference_logits(model, (), entries(tokens, 0))
    assert relative_errors(Context(model, n_ctx=512).decode(Batch.of({0: tokens})), wanted).max() > 1e-5


def test_rounding_that_adds_up_is_no_finding_on_a_server():
    ops, options = (Request("a", (0,) * 4097, 8), Wait()), ServerOptions(n_ctx=4400, n_ubatch=128, n_batch=256)
    assert kvcheck.replay(Case("mamba", ops, {"n_ctx_train": 8192}, options), "server").failure is None


def test_other_rows_of_a_recurrent_model_keep_the_plain_tolerance():
    assert kvcheck.run_case(Noisy(0, 3e-5), Case("granitehybrid", (PROMPT,))).failure.allowed == 2e-5


@pytest.mark.parametrize(
    ("noise", "fault", "fails"), [(1e-4, 0, False), (1e-4, 5e-3, True), (5e-3, 0, False), (2e-2, 0, True)]
)
def test_half_precision_gets_what_first_tokens_show_up_to_its_ceiling(noise, fault, fails):
    assert bool(kvcheck.run_case(Noisy(noise, fault, "f16"), Case("llama", (PROMPT,))).failure) is fails


@pytest.mark.needs("llama.cpp")
def test_gelu_on_llama_cpp_is_held_well_under_the_half_precision_ceiling():
    outcome = kvcheck.replay(Case("gemma3", (PROMPT,)), "llama.cpp")
    assert outcome.failure is None
    assert outcome.tally.tolerance < 4e-3


@pytest.mark.needs("llama.cpp")
def test_self_replay_sees_a_fault_that_every_shift_has():
    if (version := kvcheck.load_target("llama.cpp").version) != "9222":
        pytest.skip(f"this is a fault of build 9222, not of {version}")
    ops = (PROMPT, kvcheck.SeqRm(0, 3, 6), kvcheck.SeqAdd(0, -3, 6), Decode((Feed((0,), (30, 37)),)))
    plain, yarn = (
        kvcheck.replay(Case("llama", ops, m, self_replay=True), "llama.cpp") for m in ({}, {"rope_scaling": "yarn"})
    )
    assert (plain.failure, yarn.failure.kind) == (None, Kind.WRONG_LOGITS)


@pytest.mark.needs("llama.cpp")
def test_rope_scaling_is_drawn_for_the_long_tail():
    target = kvcheck.load_target("llama.cpp")
    assert any(drawn_case(target, "command-r", 0, i, length=1).model.get("rope_scaling") == "yarn" for i in range(30))
