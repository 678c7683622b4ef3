"""The contract's verdicts and the oracle's logits, on cases small enough to reason about."""

import dataclasses

import numpy as np
import pytest

import kvcheck
from kvcheck import (
    Arithmetic,
    Clear,
    ContextOptions,
    Decode,
    Duty,
    Feed,
    History,
    Load,
    Save,
    SeqAdd,
    SeqCp,
    SeqDiv,
    SeqKeep,
    SeqRm,
    tiny_model,
)
from kvcheck.oracle.contract import judge, pos_min_range
from kvcheck.oracle.history import Sequence
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import MOST_SHIFTS, relative_errors, tolerance

ACCEPT, MAY, REFUSE = Duty.MUST_ACCEPT, Duty.MAY_REFUSE, Duty.MUST_REFUSE


def feed(n, *seqs, start=None):
    return Decode((Feed(seqs or (0,), tuple(range(1, n + 1)), start),))


def after(arch, *ops, **options):
    history = History.empty(tiny_model(arch), ContextOptions(**options))
    for op in ops:
        history = history.after(op)
    return history


@pytest.mark.parametrize(
    ("arch", "options", "ops", "duty"),
    [
        ("llama", {"n_ctx": 8}, [feed(8)], ACCEPT),
        ("llama", {"n_ctx": 8}, [feed(9)], MAY),
        ("llama", {"n_ctx": 8, "kv_unified": False}, [feed(3)], MAY),
        ("llama", {"n_ctx": 8}, [feed(5), SeqCp(0, 1)], MAY),
        ("llama", {"n_ctx": 8}, [feed(5), SeqCp(0, 1), SeqKeep(1)], ACCEPT),
        ("llama", {"n_ctx": 8}, [feed(5), SeqCp(0, 1), Clear()], ACCEPT),
        ("mamba2", {"n_ctx": 8}, [feed(99)], ACCEPT),
        ("llama", {}, [feed(1, start=50)], ACCEPT),
        ("llama", {}, [feed(1, start=-1)], REFUSE),
        ("llama", {}, [feed(2), feed(1, start=3)], REFUSE),
        ("llama", {}, [feed(288)], REFUSE),
        ("llama", {}, [feed(1, 4)], REFUSE),
        ("llama", {}, [feed(2), feed(1, 0, 1)], REFUSE),
        ("llama", {}, [feed(2), SeqCp(0, 1), feed(1, 0, 1)], ACCEPT),
        ("llama", {}, [feed(2), feed(2, 1), feed(1, 0, 1)], MAY),
        ("llama", {}, [feed(4), SeqAdd(0, -1, 2)], ACCEPT),
        ("llama", {}, [feed(4), SeqAdd(0, -2, 2)], REFUSE),
        ("llama", {}, [feed(4), SeqAdd(0, -1)], REFUSE),
        ("llama", {}, [feed(4), SeqDiv(0, 0)], REFUSE),
        ("llama", {}, [feed(4), Save(0), Load(1, cut=1)], REFUSE),
        ("llama", {}, [feed(4), Save(0), Load(None)], REFUSE),
        ("mamba2", {}, [feed(6), SeqRm(0, 2, 4)], ACCEPT),
        ("mamba2", {}, [feed(6), SeqRm(0)], ACCEPT),
        ("mamba2", {}, [feed(6), SeqRm(0, 5)], MAY),
        ("mamba2", {}, [feed(6), SeqCp(0, 1, None, 5)], MAY),
        ("mamba2", {"n_rollback": 2}, [feed(6), SeqRm(0, 4)], ACCEPT),
        ("mamba2", {"n_rollback": 2}, [feed(6), SeqRm(0, 5), SeqRm(0, 3)], MAY),
        ("mamba2", {"n_rollback": 2}, [feed(6), SeqRm(0, 3, 5), SeqRm(0, 5)], MAY),
        ("gemma3", {}, [feed(7), SeqRm(0, 3)], ACCEPT),
        ("gemma3", {}, [feed(8), SeqRm(0, 7)], MAY),
        ("gemma3", {}, [feed(20), SeqRm(0, 2, 5), SeqAdd(0, -3, 5)], ACCEPT),
        ("gemma3", {}, [feed(20), SeqRm(0, 14, 16), SeqAdd(0, -2, 16)], MAY),
    ],
)
def test_the_verdict_on_the_last_operation(arch, options, ops, duty):
    assert judge(after(arch, *ops[:-1], **options), ops[-1]).duty is duty


@pytest.mark.parametrize(("arch", "wanted"), [("llama", (2, 2)), ("gemma3", (2, 13)), ("granitehybrid", (2, 19))])
def test_the_interval_of_the_lowest_position(arch, wanted):
    history = after(arch, feed(20), SeqRm(0, None, 2))
    assert [pos_min_range(history, seq) for seq in (0, 1)] == [wanted, (-1, -1)]


@pytest.mark.parametrize(("n_layer", "same"), [(1, True), (2, False)])
def test_kept_tokens_remember_removed_ones_from_the_second_layer_on(n_layer, same):
    def last_row(*ops):
        history = History.empty(model := tiny_model("llama", n_layer=n_layer), ContextOptions())
        for op in ops:
            past, history = history.seqs[0].entries, history.after(op)
            if isinstance(op, Decode):
                row = reference_logits(model, past, history.seqs[0].entries[len(past) :])[-1]
        return row

    edited = last_row(Decode((Feed((0,), (1, 50, 2, 3)),)), SeqRm(0, 1, 2), SeqAdd(0, -1, 2), feed(1))
    error = relative_errors(edited, last_row(feed(3), feed(1)))
    assert error < 1e-12 if same else error > 1e-2


def test_the_tolerances_ceilings():
    def ceiling(cache_type, n_shifts=0, peak=0, **arithmetic):
        return tolerance(
            after("llama", cache_type=cache_type), Sequence(n_shifts=n_shifts, peak=peak), Arithmetic(**arithmetic)
        )

    assert [ceiling(cache_type) for cache_type in ("f32", "f16", "q8_0")] == [2e-5, 1e-2, 1e-1]
    assert ceiling("f32", MOST_SHIFTS) < 3.5e-5
    assert ceiling("q8_0", MOST_SHIFTS) < 0.18
    assert ceiling("f32", trained=True) == 1e-3
    assert ceiling("f32", rounding="f16") == 1e-2
    assert ceiling("f32", peak=1000, f32_angles=True) < 2.6e-4


def test_half_precision_sums_are_allowed_more_only_past_32_tokens():
    def allowed(n):
        history = History.empty(tiny_model("llama"), ContextOptions()).fed(Feed((0,), (1,) * n))
        return tolerance(history, history.seqs[0], Arithmetic("f16", half_sums=True))

    assert [allowed(n) for n in (1, 32, 128, 512)] == [1e-2, 1e-2, 2e-2, 4e-2]


def test_nan_is_never_within_the_tolerance():
    assert relative_errors(np.array([[np.nan, 1], [np.inf, 1], [1, 1]]), np.ones((3, 2))).tolist() == [
        np.inf,
        np.inf,
        0,
    ]


@pytest.mark.parametrize(("n_rewound", "kind"), [(3, kvcheck.Kind.WRONG_REFUSAL), (4, None)])
def test_a_target_is_held_to_what_it_promises_beyond_the_contract(n_rewound, kind):
    class KeepsNothing(kvcheck.EngineTarget):
        def open(self, model, options):
            return super().open(model, dataclasses.replace(options, n_rollback=0))

    ops = (*(Decode((Feed((0,), (token,)),)) for token in range(40)), SeqRm(0, 40 - n_rewound))
    case = kvcheck.Case("gemma3", ops, context=ContextOptions(n_seq_max=1, n_ubatch=1, n_rollback=3))
    failure = kvcheck.run_case(KeepsNothing(), case).failure
    assert (failure and failure.kind) is kind
    assert kvcheck.replay(case).failure is None
