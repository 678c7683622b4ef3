"""Images in a case: their contract, their file form, self-replay, and llama.cpp's program for them."""

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, Duty, Feed, History, Image, Reason, SeqAdd, SeqCp, SeqRm, tiny_model
from kvcheck.oracle.contract import judge
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from tests.testkit.targets.test_llama_cpp_findings import standalone
from tools.drawing import drawn_case


def text(*tokens, start=None):
    return Decode((Feed((0,), tokens, start),))


def patches(n, columns, first=0, start=None):
    return Decode((Feed((0,), tuple(range(10 + first, 10 + first + n)), start),), image=Image(columns, first))


CHAT = (text(1, 2), patches(4, 3), patches(2, 3, first=4), text(3, 4, start=5), SeqCp(0, 1), SeqRm(0, 6))


@pytest.mark.parametrize(
    ("arch", "op", "reason", "positions"),
    [
        ("qwen3vl", patches(2, 2), "", [0, 1, 2, 2]),
        ("qwen3vl", patches(2, 2, first=2), "", [0, 1, 1, 1]),
        ("qwen3vl", text(7, start=9), "", [0, 1, 9]),
        ("qwen3vl", text(7, start=1), Reason.BAD_START, [0, 1]),
        ("qwen3vl", patches(2, 2, start=0), Reason.BAD_START, [0, 1]),
        ("qwen3", patches(2, 2), Reason.NO_IMAGES, [0, 1]),
        ("qwen3", text(7, start=9), Reason.BAD_START, [0, 1]),
    ],
)
def test_where_a_decode_may_start(arch, op, reason, positions):
    verdict = judge(History.empty(tiny_model(arch), ContextOptions()).after(text(1, 2)), op)
    assert (verdict.duty, verdict.reason) == (Duty.MUST_REFUSE if reason else Duty.MUST_ACCEPT, reason)
    assert [entry.pos for entry in verdict.after.seqs[0].entries] == positions


def test_a_case_file_keeps_an_image():
    case = Case("qwen3vl", CHAT)
    assert kvcheck.parse_case(kvcheck.format_case(case)) == case
    with pytest.raises(kvcheck.CaseError, match="columns"):
        kvcheck.parse_case(kvcheck.format_case(case).replace('"columns": 3', '"columns": 0'))


def test_only_a_model_that_takes_images_is_given_any():
    def has_image(arch):
        cases = (drawn_case(kvcheck.EngineTarget(), arch, 0, index) for index in range(5))
        return any(op.label() == "image" for case in cases for op in case.ops)

    assert (has_image("qwen3vl"), has_image("qwen35"), has_image("qwen3")) == (True, True, False)


@pytest.mark.parametrize("model", [{}, {"n_layer": 1}])
def test_self_replay_has_a_route_through_an_image(model):
    case = Case("qwen3vl", (*CHAT, SeqRm(0, 1, 2), SeqAdd(0, -1, 2), patches(3, 2)), model, self_replay=True)
    outcome = kvcheck.run_case("engine", case)
    assert (outcome.failure, outcome.unsupported, outcome.sent) == (None, None, outcome.steps)
    assert outcome.tally.n_decodes == 11


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.needs(name, "cc")) for name in ("llama.cpp", "newest-llama.cpp")],
)
def runner(request, newest_llama_cpp):
    with Pool(choose("llama.cpp", lib=None if request.param == "llama.cpp" else str(newest_llama_cpp))) as pool:
        yield pool


@pytest.mark.parametrize("arch", ["qwen3vl", "qwen35"])
def test_llama_cpp_agrees_with_the_oracle_on_a_chat(runner, arch):
    outcome = runner.run(Case(arch, CHAT[:-1]))
    assert (outcome.failure, outcome.unsupported, outcome.other_arithmetic) == (None, None, None)
    assert outcome.tally.n_decodes == 8


def test_the_program_for_a_chat_gives_the_reference_logits(runner, tmp_path):
    outcome = runner.run(case := Case("qwen3vl", CHAT))
    result = standalone(runner, case, outcome, tmp_path)
    assert result.returncode == 0, result.stdout
    assert "distance from the reference" in result.stdout


def test_the_program_shows_the_patch_that_was_wrong(runner, tmp_path):
    """By a quirk of llama.cpp, the second image's first patch does not see the first image's last."""
    outcome = runner.run(case := Case("qwen3vl", (patches(2, 2), patches(2, 2, start=0)), strict=True))
    assert outcome.failure.patch == (0, 0)
    result = standalone(runner, case, outcome, tmp_path)
    assert (result.returncode, "FAULT" in result.stdout) == (1, True)
    assert "llama_get_logits_ith(ctx, 0)" in (tmp_path / "repro.c").read_text()
