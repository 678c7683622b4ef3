"""A run reaches the sizes of real deployments, writes them in short, and shrinks them to where a fault begins."""

import dataclasses

import numpy as np
import pytest

import kvcheck
from kvcheck import Case, CaseError, Decode, Feed, SeqAdd, format_case, parse_case
from kvcheck.cases.outcome import Extremes
from kvcheck.levels import MEMORY
from kvcheck.search.shrinking import shrink
from tests.testkit import adapters
from tools.drawing import drawn_case

ENGINE = kvcheck.EngineTarget()
POSITION, FORKS, PROMPT, NUDGES, CROWD, ROUNDS = 12, 17, 34, 40, 54, 60  # their places in a run


def test_a_default_run_reaches_these_extremes():
    least = Extremes(position=2**31 - 200, length=4097, batch=4097, sequences=257, id=256, shifts=257, steps=400)
    reached = kvcheck.check("engine", "llama").tally.extremes
    assert reached | least == reached


@pytest.mark.parametrize(
    ("turn", "least"), [(103, Extremes(shifts=257, steps=1500)), (178, Extremes(length=1025, steps=1025))]
)
def test_a_longer_run_goes_farther(turn, least):
    outcome = kvcheck.run_case(ENGINE, drawn_case(ENGINE, "llama", 0, turn))
    assert (outcome.failure, outcome.tally.extremes | least) == (None, outcome.tally.extremes)


@pytest.mark.parametrize(("turn", "least"), [(6, Extremes(length=257, batch=257)), (22, Extremes(sequences=65))])
def test_a_server_gets_long_documents_and_many_requests_at_once(turn, least):
    server = kvcheck.load_target("server")
    outcome = kvcheck.run_case(server, drawn_case(server, "llama", 0, turn))
    assert (outcome.failure, outcome.tally.extremes | least) == (None, outcome.tally.extremes)
    assert outcome.counts["hits"] > 0


def test_a_target_that_declares_no_limits_gets_small_cases_only():
    class Modest(kvcheck.EngineTarget):
        def capabilities(self, model, options):
            return dataclasses.replace(super().capabilities(model, options), limits={})

    assert drawn_case(Modest(), "llama", 0, CROWD).context.n_seq_max <= 4
    assert drawn_case(ENGINE, "llama", 0, CROWD).context.n_seq_max > 256


def test_a_far_case_keeps_the_fixed_settings_and_uses_the_room_that_they_give():
    def longest(n_ctx):
        case = drawn_case(ENGINE, "llama", 0, 62, fixed={"n_ctx": n_ctx, "cache_type": "f16"})
        assert (case.context.n_ctx, case.context.cache_type) == (n_ctx, "f16")
        return max(len(feed.tokens) for op in case.ops if isinstance(op, Decode) for feed in op.feeds)

    assert longest(64) < 100 < 4096 < longest(65536)


@pytest.mark.parametrize("turn", [FORKS, PROMPT, NUDGES, ROUNDS])
def test_a_far_case_survives_its_file_which_is_short(turn):
    text = format_case(case := drawn_case(ENGINE, "gemma3", 0, turn))
    assert parse_case(text) == case
    assert len(text) < 8000


def typed(*ops):
    return parse_case('{"arch": "llama", "ops": [' + ", ".join(ops) + "]}")


def test_the_short_forms_mean_what_they_stand_for():
    case = typed(
        '{"op": "decode", "tokens": {"0-2": [9, {"count": 3, "first": 4}, {"count": 4, "step": 1, "below": 7}]}}',
        '{"repeat": 2, "ops": [{"op": "seq_add", "seq": 0, "delta": 1}]}',
    )
    assert case.ops == (Decode((Feed((0, 1, 2), (9, 4, 5, 6, 0, 2, 6, 5)),)), SeqAdd(0, 1), SeqAdd(0, 1))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ('{"op": "decode", "tokens": {"0": [{"count": 0}]}}', '"count" must be a whole number from 1'),
        ('{"op": "decode", "tokens": {"0": [{"count": 9, "step": 2}]}}', 'needs the key "below"'),
        ('{"op": "decode", "tokens": {"0": [{"count": 2000000000}]}}', "1,000,000 numbers at most"),
        ('{"op": "decode", "tokens": {"0-1": [1], "0,1": [2]}}', "given twice"),
        ('{"op": "decode", "tokens": {"3-1": [1]}}', "are sequence ids"),
        ('{"repeat": 2000000000, "ops": [{"op": "clear"}]}', "100,000 operations at most"),
        ('{"repeat": 9000, "ops": [{"op": "decode", "tokens": {"0-999": [1]}}]}', "1,000,000 numbers at most"),
    ],
)
def test_a_wrong_short_form_is_named(op, message):
    with pytest.raises(CaseError, match=message):
        typed(op)


class WrongBeyond(adapters.Faulty):
    def __init__(self, is_beyond):
        super().__init__()
        self.is_beyond = is_beyond

    def damage(self, session):
        decode = session.decode
        session.decode = lambda batch: decode(batch) * (1.5 if self.is_beyond(batch) else 1)


@pytest.mark.parametrize(
    ("turn", "measure", "threshold"),
    [
        (POSITION, lambda batch: max(batch.positions), 20_000),
        (PROMPT, lambda batch: len(batch.tokens), 200),
        (FORKS, lambda batch: max(map(max, batch.seqs)), 4),
    ],
)
def test_a_finding_is_shrunk_to_the_size_at_which_the_fault_begins(turn, measure, threshold):
    seen = []
    target = WrongBeyond(lambda batch: seen.append(measure(batch)) or seen[-1] >= threshold)

    def run(case):
        return kvcheck.run_case(target, case)

    case = drawn_case(target, "llama", 0, turn)
    case, _ = shrink(case, run(case), run, wanted=lambda *_: True, fixed=(), level=MEMORY)
    seen.clear()
    assert run(case).failure
    assert (len(case.ops), min(size for size in seen if size >= threshold)) == (1, threshold)


def test_a_fault_that_needs_every_sequence_of_its_context_is_shrunk_with_the_context():
    def run(case):
        return kvcheck.run_case(WrongBeyond(lambda batch: len(set(batch.seqs)) == case.context.n_seq_max >= 10), case)

    step = Decode(tuple(Feed((seq,), (1,)) for seq in range(40)))
    case = Case("llama", (step,), context=kvcheck.ContextOptions(n_ctx=320, n_seq_max=40))
    case, _ = shrink(case, run(case), run, wanted=lambda *_: True, fixed=(), level=MEMORY)
    assert case.context.n_seq_max == 10


class Float32Angles(adapters.Faulty):
    """It declares them, and is off by a hundredth."""

    def capabilities(self, model, options):
        arithmetic = kvcheck.Arithmetic(f32_angles=True, exact_halves=True)
        return dataclasses.replace(super().capabilities(model, options), arithmetic=arithmetic)

    def damage(self, session):
        decode = session.decode
        session.decode = lambda batch: decode(batch) * (1.01 if batch.positions[0] > 1000 else 1)


def test_a_far_case_needs_no_allowance_for_float32_angles():
    far = (Decode((Feed((0,), (1, 2, 3), 2**20),)),)
    hparams = drawn_case(Float32Angles(), "llama", 0, POSITION).model
    assert kvcheck.run_case(Float32Angles(), Case("llama", far)).failure is None
    assert kvcheck.run_case(Float32Angles(), Case("llama", far, hparams)).failure.allowed == 2e-5
    [rope] = {layer.rope for layer in kvcheck.tiny_model("llama", **hparams).memory_spec.attention}
    angles = np.float32(2**24 - 1) * np.array(rope.frequencies, np.float32)
    assert angles.tolist() == [(2**24 - 1) * frequency for frequency in rope.frequencies]
