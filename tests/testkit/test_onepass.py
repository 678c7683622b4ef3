"""The fast oracle is the reference, however the decodes are grouped."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import kvcheck
from kvcheck import Case, Decode, Feed, History, SeqRm
from kvcheck.oracle.contract import judge
from kvcheck.oracle.history import distinct_additions
from kvcheck.oracle.onepass import OnePass
from kvcheck.oracle.reference import reference_logits
from kvengine.ext import architectures
from tools.drawing import drawn_case

ARCHS = [each.name for each in architectures()]


def assert_equal_to_the_reference(case, group):
    history, pieces = History.empty(model := case.build_model(), case.context), []
    for op in case.ops:
        before, history = history, judge(history, op).after
        pieces += distinct_additions(before, op, history) if isinstance(op, Decode) and history is not before else []
    records, fast = [entry.record for _, new in pieces for entry in new], OnePass(model)
    got = [row for start in range(0, len(pieces), group) for row in fast.logits(pieces[start : start + group])]
    margins = [record.margin for record in records]
    wanted = [row for piece in pieces for row in reference_logits(model, *piece)]
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-9)
    np.testing.assert_allclose(margins, [record.margin for record in records], rtol=0, atol=1e-9)


@pytest.mark.parametrize("arch", ARCHS)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1000), group=st.sampled_from((1000, 3, 1)))
def test_on_drawn_cases(arch, seed, group):
    case = drawn_case(kvcheck.EngineTarget(), arch, seed, 0, fixed={"n_ctx": 48}, length=10)
    assert_equal_to_the_reference(case, group)


@pytest.mark.parametrize("back_to", [1, 63, 64, 65, 128, 149])
def test_a_rewind_steps_on_from_a_checkpoint(back_to):
    prompt, one = Decode((Feed((0,), tuple(range(150))),)), Decode((Feed((0,), (7,)),))
    assert_equal_to_the_reference(Case("granitehybrid", (prompt, SeqRm(0, back_to), one)), 1)


def test_a_token_of_a_recurrent_model_costs_a_fraction_of_its_state():
    def peak(n):
        tracemalloc.start()
        outcome = kvcheck.run_case("engine", Case("mamba2", (Decode((Feed((0,), (5,) * n),), "last"),)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert outcome.tally.n_decodes == 3
        return size

    state = 8 * sum(np.prod(spec.shape) for spec in kvcheck.tiny_model("mamba2").memory_spec.states)
    peak(1)
    assert (peak(1024) - peak(256)) / 768 < state / 3
