"""Most of these need LMCache, and so the Python that ci/install-lmcache prints. Most of their time is for imports."""

import dataclasses
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Abort, Case, Kind, Request, Reset, ServerOptions, Status, Wait
from kvcheck.findings.known import load_known
from kvcheck.protocols.declarations import version_of
from kvcheck.targets.lmcache import release
from tools.faults.planting import edited
from tools.prove_lmcache import FAULTS, installed

needs_lmcache = pytest.mark.needs("lmcache")
ROOT = Path(__file__).parents[3]
FINDINGS = ROOT / "findings" / "lmcache"
PROMPT = tuple(range(13))
REPEATED = (Request("a", PROMPT), Wait(), Request("b", PROMPT))
EVICTED = (Request("a", PROMPT), Wait(), Request("b", (2,) * 31), Wait(), Request("c", PROMPT))


def run(ops, arch="llama", target="lmcache", **options):
    outcome = kvcheck.run_case(target, Case(arch, ops, context=ServerOptions(**options)))
    assert outcome.unsupported is None
    return outcome


def reused(outcome):
    assert outcome.failure is None
    return [each.reused for each in outcome.served if each.id != "full"]


def test_without_lmcache_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(release, "is_installed", lambda: False)
    with pytest.raises(kvcheck.UsageError, match=r"LMCache is not installed: pip install lmcache vllm==0\.33\.0"):
        release.load.__wrapped__()


@needs_lmcache
def test_a_vllm_that_lmcache_does_not_support_is_an_error_of_the_set_up(monkeypatch):
    release.load()
    orders = importlib.import_module("vllm.v1.core.sched.output").CachedRequestData
    monkeypatch.setattr(orders, "make_empty", lambda: release)
    with pytest.raises(kvcheck.UsageError, match=r"cannot be checked with vLLM .*resumed_req_ids"):
        release.load.__wrapped__()


@needs_lmcache
def test_lmcache_reports_to_nobody():
    release.load()
    assert not importlib.import_module("lmcache.usage_telemetry.identity").is_usage_tracking_enabled()


@needs_lmcache
@pytest.mark.parametrize("arch", ["llama", "gemma3", "granitehybrid"])
def test_what_vllm_has_evicted_comes_back_from_lmcache(arch):
    outcome = run(EVICTED, arch, "vllm", offload="lmcache", n_spare_blocks=0)
    assert (reused(outcome), outcome.counts["restores"]) == ([0, 0, 12], 1)


@needs_lmcache
@pytest.mark.parametrize("other", [{"salt": "x"}, {"images": ((0, 2, 0),)}], ids=str)
def test_the_same_tokens_under_another_key_are_no_hit(other):
    second = Request("b", PROMPT, **other)
    assert reused(run((*REPEATED[:2], second, Wait(), dataclasses.replace(second, id="c")))) == [0, 0, 12]


@needs_lmcache
@pytest.mark.parametrize(
    ("options", "n_reused"),
    [
        ({"restart": "engine", "enable_prefix_caching": True, "lmcache_transfer_mode": "engine_driven"}, 12),
        ({"restart": "both"}, 0),
        ({"restart": "both", "lmcache_disk": "fs"}, 12),
    ],
    ids=str,
)
def test_what_outlives_a_restart(options, n_reused):
    assert reused(run(REPEATED, **options)) == [0, n_reused]


@needs_lmcache
def test_a_load_that_the_servers_death_cuts_off_is_computed():
    options = {"restart": "server", "restart_request": 2, "restart_step": 4, "transfer_delay": 5}
    options["kv_load_failure_policy"] = "recompute"
    outcome = run((*REPEATED, Wait(), Request("c", (5,) * 9), Wait(), Request("d", (5,) * 9)), **options)
    assert (reused(outcome)[2:], outcome.counts["failed transfers"]) == ([0, 8], 1)


@needs_lmcache
@pytest.mark.parametrize(("policy", "n_reused"), [("lru", 0), ("arc", 0), ("noop", 12)])
def test_a_small_tier_evicts_by_its_policy(policy, n_reused):
    others = [op for i in range(2, 6) for op in (Request(str(i), (i,) * 9), Wait())]
    outcome = run((*REPEATED[:2], *others, REPEATED[2]), n_offloaded=6, lmcache_eviction=policy)
    assert (reused(outcome)[-1], outcome.counts["evictions"] > 0) == (n_reused, policy != "noop")


@needs_lmcache
def test_a_reset_empties_the_cpu_tier_and_is_not_sent_with_a_disk():
    ops = (*REPEATED[:2], Reset(), REPEATED[2])
    assert reused(run(ops)) == [0, 0]
    assert run(ops, lmcache_disk="fs").steps[2].status is Status.NOT_SENT


@needs_lmcache
def test_no_adapter_is_sent_where_the_larger_block_that_lmcache_needs_leaves_no_room_for_one():
    outcome = run((Request("a", (1,), adapter="p"),), "granitehybrid", n_batch=5, block_size=1, draft="eagle")
    assert (outcome.failure, outcome.steps[0].status) == (None, Status.NOT_SENT)


@needs_lmcache
def test_a_hit_that_lmcache_loses_is_a_finding(monkeypatch):
    release.load()
    module = importlib.import_module("lmcache.integration.vllm.lmcache_mp_metadata")
    monkeypatch.setattr(module.LMCacheMPRequestMetadata, "GetStoreMetadata", lambda *given, **more: None)
    failure = run(REPEATED).failure
    assert (failure.kind, failure.allowed) == (Kind.LOST_HIT, 12)


@needs_lmcache
def test_a_case_that_fails_leaves_no_server_and_no_shared_memory():
    def left():
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text(encoding="ascii")
        return children, sorted(Path("/dev/shm").glob(f"lmcache_kv_{os.getpid()}_*"))

    before = left()
    assert run((*REPEATED, Wait(4), Abort("b")), transfer_delay=5).failure.kind is Kind.EXCEPTION
    assert left() == before


@needs_lmcache
@pytest.mark.parametrize("path", sorted(FINDINGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_finding_fails_as_its_own_known_entry_says_or_is_not_in_this_release(path):
    target, case = kvcheck.load_target("lmcache"), kvcheck.load_case(path)
    known = load_known(ROOT / "known" / f"lmcache-{version_of(target)}.toml")
    outcome, entries = kvcheck.run_case(target, case), [entry for entry in known if entry.case == case]
    assert outcome.unsupported is None
    assert any(entry.pattern.fits(case, outcome) for entry in entries) if entries else outcome.failure is None


@needs_lmcache
def test_a_reproducer_needs_only_vllm_and_lmcache(tmp_path):
    target, case = kvcheck.load_target("lmcache"), kvcheck.load_case(FINDINGS / "key-lacks-the-adapter.json")
    target.reproducer(case, outcome := kvcheck.run_case(target, case), tmp_path)
    code = "import sys; sys.modules.update(kvcheck=None, kvengine=None); import reproduce; reproduce.test_the_fault()"
    alone = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"Breach: {outcome.failure.message}" in alone.stderr


@needs_lmcache
def test_every_planted_fault_has_its_place():
    """`tools/run prove-lmcache` hunts them."""
    if version_of(kvcheck.load_target("lmcache")) != release.TESTED[-1]:
        pytest.skip("they are written for the newest release")
    for fault in FAULTS.values():
        assert fault.new in edited((installed() / fault.file).read_text(encoding="utf-8"), fault)
