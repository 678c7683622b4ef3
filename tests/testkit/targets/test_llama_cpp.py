"""The llama.cpp target against a real build: what agrees, and the rules that keep false alarms out."""

import dataclasses

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, Feed, Load, Save, SeqAdd, SeqCp, SeqRm, Status
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool

pytestmark = pytest.mark.needs("llama.cpp")


@pytest.fixture(scope="module")
def run():
    with Pool(choose("llama.cpp")) as runner:
        yield lambda arch, *ops, strict=False, **options: runner.run(
            Case(arch, ops, context=ContextOptions(**options), strict=strict)
        )


def decode(n, *seqs, start=None):
    return Decode((Feed(seqs or (0,), tuple(range(3, 3 + n)), start),))


def assert_all_accepted(outcome):
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert {step.status for step in outcome.steps} == {Status.ACCEPTED}
    assert outcome.tally.n_decodes >= 2


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba2", "granitehybrid"])
@pytest.mark.parametrize(
    "options", [{}, {"kv_unified": False, "n_ubatch": 3}, {"cache_type": "f16", "flash_attn": True}]
)
def test_plain_decoding_agrees_with_the_oracle(run, arch, options):
    both = Decode((Feed((0,), (9, 8)), Feed((1,), (7, 6, 5))))
    assert_all_accepted(run(arch, decode(20), decode(1), both, **options))


@pytest.mark.parametrize("arch", ["llama", "gemma3"])
def test_decoding_agrees_after_a_removal_and_a_shift(run, arch):
    assert_all_accepted(run(arch, decode(12), SeqRm(0, 2, 6), SeqAdd(0, -4, 6), decode(3)))


def test_a_rewind_past_the_window_is_sent_only_while_its_tokens_are_there(run):
    assert_all_accepted(run("gemma3", decode(30), SeqRm(0, 12), decode(2)))
    evicted = run("gemma3", decode(30), decode(1, 1), SeqAdd(0, 1), decode(20, 1), SeqRm(0, 12), decode(2))
    assert (evicted.failure, evicted.steps[4].status) == (None, Status.NOT_SENT)


def test_a_full_cache_refuses_a_decode(run):
    outcome = run("llama", decode(256), decode(1))
    assert (outcome.failure, outcome.steps[1].status) == (None, Status.REFUSED)


@pytest.mark.parametrize(
    ("arch", "ops"),
    [
        ("llama", (decode(3), SeqCp(0, 1), SeqAdd(1, 2))),
        ("mamba2", (decode(3), SeqCp(0, 1), SeqAdd(1, 2))),
        ("mamba2", (decode(3), SeqCp(0, 1, None, 2))),
        ("llama", (decode(3), Save(0), decode(1), Load(0, cut=1))),
        ("llama", (decode(3), decode(1, 4))),
        ("llama", (decode(3), decode(1, 1, start=-1))),
        ("gpt2", (decode(3), decode(1, 1, start=100_000))),
    ],
)
def test_a_quirk_is_avoided_and_breaks_the_contract_in_a_strict_run(run, arch, ops):
    usual = run(arch, *ops)
    assert (usual.failure, usual.steps[len(ops) - 1].status) == (None, Status.NOT_SENT)
    assert run(arch, *ops, strict=True).failure


@pytest.mark.parametrize(
    ("arch", "ops", "options"),
    [
        ("llama", (decode(3), SeqCp(0, 1), SeqAdd(1, 2)), {"kv_unified": False}),
        ("llama", (decode(3), SeqCp(0, 1), decode(2, 1), SeqAdd(1, 2, 3)), {}),
        ("mamba2", (decode(3), SeqCp(0, 1), decode(1, 1), SeqAdd(1, 2)), {}),
        ("llama", (decode(3), SeqCp(0, 1, 1, 2)), {}),
        ("mamba2", (decode(3), SeqCp(0, 1, 1)), {"kv_unified": False}),
        ("llama", (decode(3), SeqCp(0, 1), decode(2, 0, 1)), {}),
    ],
)
def test_what_only_resembles_a_quirk_or_a_precondition_is_checked(run, arch, ops, options):
    assert_all_accepted(run(arch, *ops, **options))


@pytest.mark.parametrize(
    ("ops", "options"),
    [
        ((decode(3), SeqCp(0, 1, 1, 2)), {"kv_unified": False}),
        ((decode(3), SeqRm(4)), {"kv_unified": False}),
        ((decode(3), decode(257)), {}),
    ],
)
def test_a_call_that_llama_cpp_asserts_against_is_never_sent(run, ops, options):
    outcome = run("llama", *ops, strict=True, **options)
    assert (outcome.failure, outcome.steps[1].status) == (None, Status.NOT_SENT)


def test_a_model_that_the_build_cannot_load_is_skipped_with_its_reason():
    @dataclasses.dataclass(frozen=True)
    class Unknown:
        arch = "unheard-of"
        n_vocab = 8

        def save(self, path):
            kvcheck.tiny_model("llama").save(path)
            path.write_bytes(path.read_bytes().replace(b"llama", b"lxama"))

    with pytest.raises(kvcheck.Unsupported, match=r"does not load this unheard-of.*unknown model architecture"):
        kvcheck.load_target("llama.cpp").open(Unknown(), ContextOptions())


def test_heads_that_cannot_be_quantised_are_skipped(run):
    assert "blocks of 32" in run("llama", decode(1), cache_type="q8_0").unsupported


def test_a_target_that_is_made_by_hand_refuses_a_missing_device_too():
    target = type(kvcheck.load_target("llama.cpp"))(backend="abacus")
    with pytest.raises(kvcheck.UsageError, match=r"unknown backend 'abacus'; here .* has cpu"):
        kvcheck.run_case(target, Case("llama", (decode(4),)))


def test_flash_attention_is_checked_past_the_first_256_cells(run):
    assert_all_accepted(run("nemotron_h", decode(280), decode(2), flash_attn=True, n_ctx=512))
