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


def test_a_new_order_matters_only_in_the_cases_that_give_it(monkeypatch):
    release.load()
    scheduler = importlib.import_module("vllm.v1.core.sched.scheduler")

    @dataclasses.dataclass
    class Newer(scheduler.SchedulerOutput):
        blocks_to_swap: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.blocks_to_swap = [1] if any(new.num_computed_tokens for new in self.scheduled_new_reqs) else []

    monkeypatch.setattr(scheduler, "SchedulerOutput", Newer)
    assert (run(EVICTED[:3]).failure, run(EVICTED[:3]).unsupported) == (None, None)
    assert "the scheduler set Newer.blocks_to_swap" in run(EVICTED).unsupported


def test_an_option_that_the_release_lacks_is_left_out_and_named(monkeypatch):
    assert release.lacking() == ()
    monkeypatch.setattr(release, "lacking", lambda: ("watermark", "retention_blocks", "transfer_fails_one_in"))
    target, model = kvcheck.load_target("vllm"), kvcheck.tiny_model("gemma3")
    menu = target.options(model)
    assert "watermark" not in menu
    features = target.features(model, {name: values[0] for name, values in menu.items()})
    assert "watermark (not in this release)" in features.untried
    assert run(EVICTED, "gemma3", offload="native").failure is None


def test_a_configuration_that_vllm_refuses_is_skipped_in_its_words():
    assert run(EVICTED, "mamba2", retention_blocks=2).unsupported == (
        "vLLM refuses the options: prefix_cache_retention_interval must be 0 or None for Mamba and hybrid Mamba models."
    )


def test_the_report_says_what_was_not_tested(command):
    result = command(f"run llama granitehybrid --target vllm --in-process --examples 6 --known {KNOWN}")
    assert result.exit_code == 0, result.output
    assert "kernels and the model runner were not tested" in " ".join(result.output.split())


@pytest.mark.parametrize("path", sorted(FINDINGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_finding_fails_as_its_own_known_entry_says_or_has_been_fixed(path):
    case = kvcheck.load_case(path)
    outcome, entries = kvcheck.run_case("vllm", case), [entry for entry in load_known(KNOWN) if entry.case == case]
    assert outcome.unsupported is None
    assert any(entry.pattern.fits(case, outcome) for entry in entries) if entries else outcome.failure is None


def test_a_reproducer_needs_only_vllm(tmp_path):
    target, case = kvcheck.load_target("vllm"), kvcheck.load_case(FINDINGS / "one-token-prompt-is-padded.json")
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
