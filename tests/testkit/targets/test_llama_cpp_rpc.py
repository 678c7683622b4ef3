"""Placing a cache on devices. These are two RPC servers, which need no GPU, and which kvcheck starts on loopback."""

import contextlib
import json
import re
import subprocess
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, Feed, Load, Request, Save, SeqAdd, SeqCp, SeqRm, ServerOptions, Wait
from kvcheck.findings.confirmation import doubt_about
from kvcheck.findings.known import load_known
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool

pytestmark = pytest.mark.needs("newest-llama.cpp")

ROOT = Path(__file__).parents[3]
KNOWN = ROOT / "known/llama.cpp-newest.toml"
OPS = Decode((Feed((0,), tuple(range(12))),)), SeqCp(0, 1), Save(1), SeqRm(1, 8), Load(2), SeqAdd(2, 3)
TURNS = Request("a", tuple(range(9)), 3), Wait(), Request("b", (7,), 3, after="a"), Wait()
PLACEMENTS = [
    ({}, ("RPC0",)),
    ({"n_gpu_layers": 2}, ("CPU", "RPC0")),
    ({"kv_offload": False}, ("CPU",)),
    ({"split_mode": "layer"}, ("RPC0", "RPC1")),
    ({"split_mode": "tensor"}, ("RPC0", "RPC1")),
]


@pytest.fixture(scope="module")
def library(newest_llama_cpp):
    with Pool(choose("llama.cpp", lib=str(newest_llama_cpp), backend="rpc")) as pool:
        yield pool


@pytest.mark.parametrize(("options", "places"), PLACEMENTS, ids=str)
def test_the_cache_lies_where_it_is_placed(library, options, places):
    outcome = library.run(Case("llama", OPS, context=ContextOptions(**options)))
    assert (outcome.failure, outcome.unsupported, outcome.cache_on) == (None, None, places)


@pytest.mark.parametrize(("options", "places"), PLACEMENTS[2:4], ids=str)
def test_so_does_the_servers(newest_llama_cpp, options, places):
    target = kvcheck.load_target("llama-server", lib=str(newest_llama_cpp), backend="rpc")
    outcome = kvcheck.run_case(target, Case("llama", TURNS, context=ServerOptions(**options)))
    assert (outcome.failure, outcome.served[1].reused, outcome.cache_on) == (None, 11, places)


def test_the_servers_open_no_port_for_each_other(newest_llama_cpp):
    """That one would not be on loopback alone."""
    target, model = (
        kvcheck.load_target("llama-server", lib=str(newest_llama_cpp), backend="rpc"),
        kvcheck.tiny_model("llama"),
    )
    options = {name: values[0] for name, values in target.options(model).items()} | {"split_mode": "tensor"}
    with contextlib.closing(target.start(model, options)) as server:
        server.call("/completion", {"prompt": [1, 2], "n_predict": 2})
        assert "Accepted client connection" in server.log()  # so the servers' words are in it
        assert "communicator" not in server.log()


def test_a_servers_program_starts_its_own_rpc_servers(newest_llama_cpp, tmp_path):
    target = kvcheck.load_target("llama-server", lib=str(newest_llama_cpp), backend="rpc")
    case = kvcheck.load_case(ROOT / "findings/llama-server/devices/tensor-split-aborts-the-server.json")
    outcome = kvcheck.run_case(target, case)
    assert doubt_about(target.reproducer(case, outcome, tmp_path), tmp_path, outcome.failure, timeout=60) is None


def test_each_known_fault_of_rpc_fits_its_case(library):
    entries = [each for each in load_known(KNOWN) if each.backends and each.is_for(library.target)]
    assert entries
    assert [each.reason for each in entries if not each.pattern.fits(each.case, library.run(each.case))] == []


def test_a_device_that_computes_in_float32_is_held_to_that(library):
    assert library.run(Case("llama", OPS[:1])).tally.tolerance < 3e-5


def test_one_device_can_be_named_and_its_servers_end_with_the_run(newest_llama_cpp):
    def servers():
        listed = subprocess.run(
            ["ps", "-eww", "-o", "pid,pgid,args"], capture_output=True, text=True, check=True
        ).stdout
        return {tuple(line.split()[:2]) for line in listed.splitlines() if "rpc-server --host" in line}

    with Pool(choose("llama.cpp", lib=str(newest_llama_cpp), backend="RPC1")) as pool:
        assert pool.run(Case("llama", OPS)).cache_on == ("RPC1",)
        assert "two devices" in pool.run(Case("llama", OPS, context=ContextOptions(split_mode="layer"))).unsupported
        own = {each for each in servers() if each[1] == str(pool._workers[0]._process.pid)}
    assert len(own) == 2
    deadline = time.monotonic() + 10
    while own & servers():
        assert time.monotonic() < deadline


def test_a_missing_device_is_an_error_that_names_those_there_are(command, newest_llama_cpp):
    done = command(f"run llama --lib {newest_llama_cpp} --backend sycl")
    assert done.exit_code == 2
    assert re.search("unknown backend 'sycl'; here it has cpu, .*rpc, .*RPC0, RPC1", done.output)


def test_the_devices_are_listed(command, newest_llama_cpp, monkeypatch):
    monkeypatch.setenv("KVCHECK_LLAMA_CPP", str(newest_llama_cpp))
    listed = {each["name"]: each["devices"] for each in json.loads(command("targets --json").output)}
    assert listed["llama.cpp"] == listed["llama-server"]
    assert {"cpu", "rpc", "RPC0", "RPC1"} <= set(listed["llama.cpp"])


@pytest.mark.needs("cc")
def test_a_fault_that_the_cpu_has_too_is_said_to_and_its_program_takes_the_device(command, tmp_path, newest_llama_cpp):
    kvcheck.save_case(
        Case("llama", (OPS[0], kvcheck.SeqDiv(0, 2)), context=ContextOptions(split_mode="layer")), "a.json"
    )
    done = command(f"replay a.json --lib {newest_llama_cpp} --backend rpc --out out")
    assert "It was found on RPC0 and RPC1, and the CPU has it too." in done.output
    assert "confirmed without kvcheck" in done.output
    assert 'ggml_backend_dev_by_name("RPC1")' in next(tmp_path.glob("out/*/repro.c")).read_text(encoding="utf-8")
