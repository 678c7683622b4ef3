"""llama.cpp on the first GPU backend that its build finds. `ci/vulkan` brings one in software, and `ci/gpu` a card."""

import json
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, Feed, Load, Request, Save, SeqAdd, SeqCp, SeqRm, ServerOptions, Wait
from kvcheck.ext.llama_cpp import devices_in
from kvcheck.findings.known import load_known
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from tools.score_devices import planter

pytestmark = pytest.mark.needs("llama.cpp-gpu")

ROOT = Path(__file__).parents[3]


def decode(*tokens, seq=0):
    return Decode((Feed((seq,), tokens),))


def known_file(target):
    return ROOT / f"known/llama.cpp-{target.version}.toml"


def report_of(command, line, gpu):
    done = command(f"{line} --backend {gpu} --json report.json --out out")
    return done, json.loads(Path("report.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("models", "memories"),
    [
        ("llama mamba2", ["kv", "recurrent"]),
        ("gemma3 --set n_layer=2 --set window_period=2", ["iswa"]),
        ("granitehybrid", ["hybrid"]),
    ],
    ids=["kv and recurrent", "iswa", "hybrid"],
)
def test_the_short_cases_pass(command, gpu, models, memories):
    """On a build with no list of known findings, those that the CPU has too are let pass."""
    known = known_file(kvcheck.load_target("llama.cpp"))
    excuse = f"--known {known}" if known.exists() else "--baseline-with backend=cpu"
    done, report = report_of(command, f"run {models} --target llama.cpp --quick {excuse}", gpu)
    assert done.exit_code == 0, done.output
    assert [result["memory"] for result in report["results"]] == memories
    for result in report["results"]:
        places = result["cache_on"]
        assert not {"decode", "seq_rm", "seq_add"} & set(result["untried"])
        assert sum(n for devices, n in places.items() if "CPU" not in devices) > sum(places.values()) / 2
        assert "CPU" in places
        assert any(devices.startswith("CPU and ") for devices in places)


def test_each_known_fault_of_the_device_shows_there_and_not_on_the_cpu(gpu):
    with Pool(choose("llama.cpp", backend=gpu)) as device, Pool(choose("llama.cpp")) as cpu:
        entries = load_known(known_file(cpu.target)) if known_file(cpu.target).exists() else []
        own = [each for each in entries if each.backends and each.case and each.is_for(device.target)]
        if not own:
            pytest.skip("none is known of this build and backend")
        for entry in own:
            assert entry.pattern.fits(entry.case, device.run(entry.case)), entry.reason
            assert (entry.is_for(cpu.target), cpu.run(entry.case).failure) == (False, None)


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba2", "granitehybrid"])
def test_the_server_reuses_a_turn_from_the_device(gpu, arch):
    ops = Request("a", tuple(range(12)), 3), Wait(), Request("b", (7,), 3, after="a"), Request("c", (1, 2), 2)
    target = kvcheck.load_target("llama-server", backend=gpu)
    outcome = kvcheck.run_case(target, Case(arch, ops, {}, ServerOptions()))
    assert (outcome.failure, outcome.unsupported, outcome.served[1].reused) == (None, None, 14)
    assert outcome.cache_on == (next(each.name for each in devices_in(target.build) if each.backend == gpu),)


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    return planter(None, tmp_path_factory.mktemp("planter"))


@pytest.fixture
def plant(preload, monkeypatch):
    """In the workers that start from then on."""
    monkeypatch.setenv("LD_PRELOAD", str(preload))
    return lambda fault: monkeypatch.setenv("PLANTED", fault)


PROMPT = decode(1, 2, 3, 4, 5)
PLANTED = {
    "copy-is-not-awaited": Case("llama", (PROMPT, SeqCp(0, 1), decode(6, seq=1)), {}, ContextOptions(kv_unified=False)),
    "upload-is-not-awaited": Case("llama", (PROMPT, Save(0), Load(1), decode(6, seq=1))),
    "download-is-aligned-down": Case("llama", (PROMPT, SeqRm(0, 0, 1), Save(0), Load(1))),
    "shift-works-on-a-temporary": Case("llama", (PROMPT, SeqAdd(0, 2, 3))),
    "state-is-not-zeroed": Case("mamba2", (PROMPT, SeqRm(0), PROMPT)),
}


@pytest.mark.needs("cc")
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_shows_on_the_device_and_not_on_the_cpu(gpu, plant, fault):
    plant(fault)
    for backend, kind in {gpu: "wrong logits", "cpu": None}.items():
        with Pool(choose("llama.cpp", backend=backend)) as pool:
            failure = pool.run(PLANTED[fault]).failure
        assert (failure and failure.kind) == kind


@pytest.mark.needs("cc")
def test_those_cases_pass_with_nothing_planted(gpu, plant):
    with Pool(choose("llama.cpp", backend=gpu)) as pool:
        outcomes = [pool.run(case) for case in PLANTED.values()]
    assert {(outcome.failure, outcome.unsupported) for outcome in outcomes} == {(None, None)}


@pytest.mark.needs("cc")
def test_a_wrong_kernel_is_no_other_arithmetic_and_is_told_from_a_fault_of_the_cache(command, gpu, plant):
    plant("kernel-is-wrong")
    kvcheck.save_case(Case("llama", (PROMPT,)), "case.json")
    done, report = report_of(command, "replay case.json --target llama.cpp", gpu)
    [finding] = report["findings"]
    assert finding["title"].startswith(f"Only on {finding['on_device']['device']}, ")
    assert "It shows without a past" in done.output
    assert "LLAMA_GRAPH_REUSE_DISABLE=1 cures it." in done.output
