import dataclasses
import os
import time

import pytest

import kvcheck
from kvcheck import Case, Clear, ContextOptions, Decode, Feed, Kind, SeqCp, Status, UsageError, check, find_faults
from tests.testkit import adapters

ARCHS = ["llama", "gemma3", "mamba2", "granitehybrid"]
ADAPTERS = "tests.testkit.adapters"


@pytest.mark.parametrize("arch", ARCHS)
def test_the_engine_passes(arch, backend):
    result = check("engine", arch, backend=backend, examples=40 if backend == "cpu" else 10, seed=1)
    assert result.tally.n_decodes >= 0.3 * result.tally.n_ops > 0
    assert 0 < result.tally.ratio < 1
    if backend == "cpu":
        assert {state for state, count in result.reached.items() if count < 2} <= {"256+ tokens"}


def test_the_same_seed_finds_the_same_with_any_number_of_jobs():
    one, two = (find_faults(f"{ADAPTERS}:TwoFaults", "llama", examples=25, jobs=jobs) for jobs in (1, 2))
    assert [f.case for f in one.findings] == [f.case for f in two.findings]
    assert (one.tally.n_ops, one.reached) == (two.tally.n_ops, two.reached)
    assert sorted((f.failure.kind, f.pattern.ops, len(f.case.ops)) for f in one.findings) == [
        (Kind.WRONG_BOUNDS, ("seq_keep",), 2),
        (Kind.WRONG_LOGITS, ("seq_div",), 2),
    ]


def test_shards_share_out_the_cases_of_one_run():
    def n_ops(**options):
        return find_faults("engine", "llama", examples=7, **options).tally.n_ops

    assert n_ops(shard=(1, 2)) + n_ops(shard=(2, 2)) == n_ops() != n_ops(seed=1)


def test_fixed_settings_are_neither_drawn_nor_shrunk_away():
    [finding] = find_faults(adapters.DropsARow(), "gemma3", examples=3, window=5, n_ubatch=7, max_findings=1).findings
    assert finding.failure.kind is Kind.WRONG_SHAPE
    assert (finding.case.model, finding.case.context.n_ubatch) == ({"window": 5}, 7)


def test_a_target_that_is_always_full_fails():
    with pytest.raises(AssertionError, match="decode must be accepted here, but was refused: full") as raised:
        check(adapters.AlwaysFull(), "llama")
    assert raised.value.case.ops == (Decode((Feed((0,), (1,)),)),)


def test_probes_come_only_at_the_end_and_reach_a_full_cache():
    ops = (Decode((Feed((0,), (1, 2)), Feed((2,), (3, 4)))), SeqCp(0, 0))
    outcome = kvcheck.replay(Case("llama", ops, context=ContextOptions(n_ctx=4)))
    assert tuple(step.op for step in outcome.steps[:2]) == ops
    probes = [step.op for step in outcome.steps[2:] if step.probe and step.status is Status.ACCEPTED]
    assert {op.feeds[0].seqs for op in probes if isinstance(op, Decode)} == {(0,), (2,)}


def test_a_quirk_is_avoided_unless_the_run_is_strict():
    assert check(adapters.Quirky(), "llama", examples=10).quirks == ("a copy spoils it",)
    [finding] = find_faults(adapters.Quirky(), "llama", examples=10, strict=True).findings
    assert kvcheck.replay(finding.case, adapters.Quirky()).failure is not None


def test_near_ties_of_sparse_experts_are_skipped_and_counted():
    result = check("engine", "granitehybrid", examples=10, n_expert=4, cache_type="q8_0")
    assert result.tally.n_near_ties > 0


def test_an_abort_is_a_shrunk_finding_with_its_stderr():
    [finding] = find_faults(f"{ADAPTERS}:Aborts", "llama", examples=40).findings
    assert (finding.case.ops, finding.failure.kind) == ((Clear(),), Kind.CRASH)
    assert finding.failure.message.endswith("assertion failed: cells > 0")
    assert finding.outcome.steps[-1].status is Status.FAILED


def test_a_hang_is_a_finding_and_its_process_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("HANG_NOTE", str(note := tmp_path / "pid"))
    outcome = kvcheck.replay(Case("llama", (Clear(),)), f"{ADAPTERS}:Hangs", timeout=3)
    assert (outcome.failure.kind, outcome.steps[-1].op) == (Kind.HANG, Clear())
    time.sleep(0.1)
    with pytest.raises(OSError, match="No such process"):
        os.kill(int(note.read_text()), 0)


class WrongMenu(adapters.Fixed):
    def capabilities(self, model, options):
        return dataclasses.replace(super().capabilities(model, options), options={"n_seqs": (1,)})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (adapters.Incomplete(), "adapter's EngineSession has no method seq_keep"),
        (WrongMenu(), "adapter's Capabilities.*unknown option 'n_seqs'"),
        (object(), "not a target"),
        ("os:getcwd", "not a target: it lacks name, capabilities, open"),
        ("no_such_module:Target", "cannot be loaded: ModuleNotFoundError"),
        ("lama.cpp", "Did you mean llama.cpp"),
    ],
)
def test_a_mistake_in_an_adapter_is_reported_as_one(target, message):
    with pytest.raises(UsageError, match=message):
        check(target, "llama", examples=1)
