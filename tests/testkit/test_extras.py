"""The calls that only some memories have: their meaning, and that a fault in each is found."""

import dataclasses

import pytest

import kvcheck
from kvcheck import AbortedDecode, Case, CaseError, EngineTarget, Extra, Feed, Load, Relay, Save, SeqAdd, Status
from tests.every_call import EVERY_CALL, decode


def statuses(*ops, target=None, arch="llama"):
    outcome = kvcheck.run_case(target or EngineTarget(), Case(arch, ops))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    return [step.status for step in outcome.steps if not step.probe]


def test_every_extra_is_written_to_a_case_file_and_run_by_the_engine():
    assert set().union(*(op.needs() for op in EVERY_CALL)) == set(Extra)
    assert kvcheck.parse_case(kvcheck.format_case(case := Case("llama", EVERY_CALL))) == case
    others = [
        (op, status) for op, status in zip(EVERY_CALL, statuses(*EVERY_CALL), strict=True) if status != "accepted"
    ]
    refused = [decode(-1), Relay(1, {"cache_type": "f16"}), Load(2, 1, flip=0), Load(2, 1, flip=-9)]
    assert others == [(op, Status.REFUSED) for op in refused]


@pytest.mark.parametrize(
    ("ops", "status"),
    [
        ((Save(0, partial=True), SeqAdd(0, 1), Load(0)), Status.REFUSED),
        ((Save(0, partial=True), kvcheck.SeqCp(0, 1), decode(4, seqs=(1,)), Load(1)), Status.ACCEPTED),
        ((Save(0, 0, device=True), Save(0, 1, device=True), Load(0, 0)), Status.NOT_SENT),
        ((Save(0, device=True), Load(0, cut=1)), Status.NOT_SENT),
        ((Save(0), Relay(0, {"n_ctx": 2})), Status.REFUSED),
        ((AbortedDecode((Feed((0,), (1,) * 300),)),), Status.NOT_SENT),
    ],
)
def test_what_becomes_of_the_last_step(ops, status):
    assert statuses(decode(1, 2, 3), *ops, arch="granitehybrid")[-1] is status


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ('"save", "seq": null, "partial": true', "needs one sequence"),
        ('"relay", "context": {"n_cxt": 8}', "Did you mean n_ctx"),
        ('"relay", "context": {"n_ctx": 0}', "n_ctx must be"),
        ('"decode_unplaced", "tokens": {"0": [1]}, "start": {"0": 4}', 'takes no "start"'),
        ('"decode_aborted", "tokens": {"0": [1]}, "after": -1', "a whole number from 0"),
    ],
)
def test_a_wrong_step_is_named(op, message):
    with pytest.raises(CaseError, match=message):
        kvcheck.parse_case(f'{{"arch": "llama", "ops": [{{"op": "save", "seq": 0}}, {{"op": {op}}}]}}')


class Wrapped(EngineTarget):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def open(self, model, options):
        self.change(session := super().open(model, options), super().open(model, options))
        return session


def test_a_wrapper_that_knows_of_no_extras_is_sent_none():
    def wrap(session, _):
        session.decode = lambda batch, inner=session.decode: inner(batch)

    assert statuses(decode(1), AbortedDecode((Feed((0,), (1,)),)), target=Wrapped(wrap))[-1] is Status.NOT_SENT


def abort_drops_the_sequence(session, _):
    def decode(batch, inner=session.decode, **how):
        try:
            return inner(batch, **how)
        except kvcheck.Aborted:
            session.seq_rm(batch.seqs[0][0], None, None)
            raise

    session.decode = decode


def positions_start_from_zero(session, _):
    def decode(batch, inner=session.decode, placed=True, **how):
        return inner(batch if placed else dataclasses.replace(batch, positions=range(len(batch.tokens))), **how)

    session.decode = decode


def partial_load_does_nothing(session, _):
    session.load = lambda seq, saved, inner=session.load, partial=False, **how: partial or inner(seq, saved)


def file_is_of_another_context(session, spare):
    session.save_file = spare.save_file


@pytest.mark.parametrize(
    ("fault", "label"),
    [
        (abort_drops_the_sequence, "decode_aborted"),
        (positions_start_from_zero, "decode_unplaced"),
        (partial_load_does_nothing, "partial save"),
        (file_is_of_another_context, "file save"),
    ],
)
def test_the_fuzzer_finds_a_fault_in_an_extra(fault, label):
    (finding,) = kvcheck.find_faults(Wrapped(fault), "mamba2", examples=200, max_findings=1).findings
    assert label in finding.pattern.ops
