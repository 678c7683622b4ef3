"""These need vLLM, and so the Python that ci/install-vllm prints. They take about 30 s, most of it to import vLLM."""

import dataclasses
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Wait
from kvcheck.findings.known import load_known
from kvcheck.targets.vllm import release
from tools.prove_vllm import FAULTS, KNOWN, catches, planted

pytestmark = pytest.mark.needs("vllm")
FINDINGS = Path(__file__).parents[3] / "findings" / "vllm"
EVICTED = (Request("a", (1,) * 13), Wait(), Request("b", (2,) * 31), Wait(), Request("c", (1,) * 13))


def run(ops, arch="llama", **options):
    return kvcheck.run_case("vllm", Case(arch, ops, context=ServerOptions(**options)))


@pytest.mark.parametrize("arch", ["llama", "gemma3", "llama4", "mamba2", "granitehybrid"])
def test_a_second_turn_is_a_hit_and_is_right(arch):
    outcome = run((Request("a", tuple(range(9)), 3), Wait(), Request("b", (7,), 3, after="a")), arch)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.served[1].reused == 8


@pytest.mark.parametrize("other", [{"salt": "x"}, {"adapter": "p"}, {"images": ((0, 2, 0),)}], ids=str)
def test_the_same_tokens_under_another_key_are_no_hit(other):
    first, second = Request("a", (1,) * 9), Request("b", (1,) * 9, **other)
    outcome = run((first, Wait(), second, Wait(), dataclasses.replace(second, id="c")))
    assert (outcome.failure, [each.reused for each in outcome.served[:3]]) == (None, [0, 0, 8])


@pytest.mark.parametrize(("offload", "reused"), [(None, 0), ("native", 12), ("simple", 12)])
def test_what_was_evicted_comes_back_from_the_host(offload, reused):
    outcome = run(EVICTED, n_spare_blocks=0, offload=offload, transfer_delay=5)
    assert (outcome.failure, outcome.served[2].reused) == (None, reused)


def test_a_store_that_fails_is_not_loaded():
    outcome = run(EVICTED, n_spare_blocks=0, offload="native", transfer_fails_one_in=1)
    assert (outcome.failure, outcome.served[2].reused) == (None, 0)
    assert outcome.counts["failed transfers"]


def test_a_users_connector_is_the_one_that_is_checked(command, tmp_path, monkeypatch):
    (tmp_path / "Mine.py").write_text(
        "from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector\n"
        "class Forgetful(OffloadingConnector):\n"
        "    def build_connector_meta(self, output):\n"
        "        orders = super().build_connector_meta(output)\n"
        "        orders.load_jobs = {}\n"
        "        return orders\n",
        encoding="utf-8",
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert run(EVICTED, n_spare_blocks=0, connector="Mine:Forgetful").failure.kind is Kind.HANG
    result = command("run llama --target vllm --in-process --set connector=Mine:Absent")
    assert "module 'Mine' has no attribute 'Absent'" in result.output


@pytest.mark.parametrize(
    ("connector", "error"),
    [("no_such:Thing", "No module named 'no_such'"), (":", "module:Class"), ("pathlib:Path", "it extends no")],
)
def test_a_connector_that_cannot_be_driven_is_refused(connector, error):
    with pytest.raises(kvcheck.UsageError, match=error):
        run(EVICTED, connector=connector)


def test_an_order_that_the_worker_does_not_know_is_refused(monkeypatch):
    release.load()
    module = importlib.import_module("vllm.v1.core.sched.output")
    newer = dataclasses.make_dataclass("Newer", [("blocks_to_swap", int, 0)], bases=(module.SchedulerOutput,))
    monkeypatch.setattr(module, "SchedulerOutput", newer)
    with pytest.raises(kvcheck.UsageError, match=r"has blocks_to_swap, .* was tested with 0\.35\.0"):
        release.require_known_fields()


def test_the_report_says_what_was_not_tested(command):
    result = command(f"run llama granitehybrid --target vllm --in-process --examples 6 --known {KNOWN}")
    assert result.exit_code == 0, result.output
    assert "kernels and the model runner were not tested" in " ".join(result.output.split())


@pytest.mark.parametrize("path", sorted(FINDINGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_finding_fails_as_its_own_known_entry_says(path):
    case = kvcheck.load_case(path)
    outcome = kvcheck.run_case("vllm", case)
    assert case in [entry.case for entry in load_known(KNOWN) if entry.pattern.fits(case, outcome)]


def test_a_reproducer_needs_only_vllm(tmp_path):
    target, case = kvcheck.load_target("vllm"), kvcheck.load_case(FINDINGS / "block-is-zeroed-before-its-store.json")
    target.reproducer(case, outcome := kvcheck.run_case(target, case), tmp_path)
    assert "from kvcheck" not in (tmp_path / "reproduce.py").read_text(encoding="utf-8")
    code = "import sys; sys.modules.update(kvcheck=None, kvengine=None); import reproduce; reproduce.test_the_fault()"
    alone = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"Breach: {outcome.failure.message}" in alone.stderr


def test_every_planted_fault_has_its_place():
    """`tools/run prove-vllm` hunts them all."""
    for name in FAULTS:
        with planted(name):
            pass
    assert run(EVICTED).failure is None


@pytest.mark.parametrize(
    ("name", "arch", "message"),
    [
        ("window-is-freed-a-token-early", "gemma3", "a window layer reads"),
        ("key-lacks-the-adapter", "llama", "a full layer reads another text"),
        ("state-is-taken-off-the-blocks-edge", "mamba2", "a state layer reads"),
    ],
)
def test_a_planted_fault_is_caught(name, arch, message):
    assert any(failure.message.startswith(message) for _, failure in catches(name, 0, [arch]))
