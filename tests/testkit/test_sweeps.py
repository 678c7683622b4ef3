"""Many architectures, models, cases or shards in one report."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvcheck
from kvengine.ext import architectures

ROOT = Path(__file__).parents[2]
ADAPTERS = "tests.testkit.adapters"
TWO_FAULTS = f"--target {ADAPTERS}:TwoFaults --in-process"


def read(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def verdicts(report):
    return {result["name"]: result["verdict"] for result in report["results"]}


def gist(report):
    counts = [(result["name"], result["n_cases"], result["n_ops"], result["reached"]) for result in report["results"]]
    return counts, [(each["archs"], each["case"], each["pictures"], each["replay"]) for each in report["findings"]]


def write_case(path, *ops, arch="llama"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"arch": arch, "ops": [{"op": "decode", "tokens": {"0": [1, 2]}}, *ops]}))


def test_all_is_every_architecture_of_the_target(command):
    assert command("run all --examples 2 --length 1 --in-process --set cache_type=f32 --json r.json").exit_code == 0
    assert list(verdicts(read("r.json"))) == [each.name for each in architectures()]


def test_one_that_cannot_be_set_up_crashes_or_hangs_is_one_row(command):
    line = f"run qwen2 qwen3 qwen3moe 'mamba*' --target {ADAPTERS}:BrokenForSome --timeout 0.7 --length 1 --examples 2"
    done, report = command(f"{line} --json r.json"), read("r.json")
    rows = {result["name"]: (result["verdict"], result["why"]) for result in report["results"]}
    assert (done.exit_code, rows["qwen2"][0], "no kernels" in rows["qwen2"][1]) == (1, "inconclusive", True)
    assert [(each["archs"], each["kind"]) for each in report["findings"]][:2] == [
        (["qwen3"], "crash"),
        (["qwen3moe"], "hang"),
    ]
    assert [result["n_cases"] for result in report["results"] if result["name"].startswith("mamba")] == [2, 2]


class InterruptedOnMamba(kvcheck.EngineTarget):
    def open(self, model, options):
        if model.arch == "mamba2":
            raise KeyboardInterrupt
        return super().open(model, options)


def test_an_interrupt_is_no_trouble_of_the_rows_that_wait_their_turn(command):
    done = command(f"run llama mamba2 --target {__name__}:InterruptedOnMamba --in-process --json r.json")
    assert (done.exit_code, [result["trouble"] for result in read("r.json")["results"]]) == (130, ["", ""])


def test_a_setting_that_a_matched_architecture_lacks_skips_it(command):
    done = command("run 'gpt*' --set window=4 --examples 1 --in-process --json r.json")
    assert (done.exit_code, verdicts(read("r.json"))["gpt2"], "unknown hyperp" in done.stdout) == (0, "skipped", True)


def test_a_fault_in_many_architectures_is_one_finding_with_one_folder(command):
    done = command(f"run llama gpt2 mamba mamba2 phi3 {TWO_FAULTS} --examples 25 --json r.json --html r.html")
    findings = read("r.json")["findings"]
    assert (done.exit_code, sorted(each["pattern"]["ops"] for each in findings)) == (1, [["seq_div"], ["seq_keep"]])
    assert all(len(each["archs"]) >= 4 for each in findings)
    page = Path("r.html").read_text(encoding="utf-8")
    assert page.index('class="matrix"') < page.index('id="finding-1"')
    assert "mamba2" in Path(findings[0]["issue"]).read_text(encoding="utf-8")


def test_a_folder_of_models_has_a_row_for_each_file(command):
    for line in ("llama -o zoo/a.gguf", "llama -o zoo/deep/b.gguf --seed 1", "mamba2 -o zoo/c"):
        command(f"make {line}")
    Path("zoo/torn.gguf").write_bytes(Path("zoo/a.gguf").read_bytes()[:100])
    done = command("run --model zoo --examples 1 --in-process --json r.json")
    passed = dict.fromkeys(("a.gguf", "c", "deep/b.gguf"), "passed")
    assert (done.exit_code, verdicts(read("r.json"))) == (2, passed | {"torn.gguf": "inconclusive"})


def test_a_killed_run_goes_on_to_the_same_results(command, tmp_path):
    line = f"run llama mamba2 {TWO_FAULTS} --length 8 --stages drawn --out {tmp_path / 'out'}"
    with subprocess.Popen([sys.executable, "-m", "kvcheck", *line.split(), "--time", "100"], cwd=ROOT) as run:
        while not (saved := list(tmp_path.glob("out/progress-*.json"))):
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    done = [result["n_cases"] for result in read(saved[0])["results"]]
    other = command(f"{line} --seed 1 --resume")
    assert (other.exit_code, "is of another run" in other.stderr) == (2, True)

    line += f" --examples {max(done) + 3}"
    assert command(f"{line} --resume --json resumed.json").exit_code == command(f"{line} --json whole.json").exit_code
    assert gist(read("resumed.json")) == gist(read("whole.json"))


def test_shards_merge_into_the_report_of_the_whole(command):
    line = "run llama mamba2 --examples 6 --in-process"
    for name, shard in {"whole": "1/1", "a": "1/2", "b": "2/2"}.items():
        command(f"{line} --shard {shard} --json {name}.json")
    assert command("merge a.json b.json --json merged.json").exit_code == 0
    assert gist(read("merged.json")) == gist(read("whole.json"))

    shutil.copy("a.json", "again.json")
    command(f"run llama --examples 1 {TWO_FAULTS} --json other.json")
    for names, words in {
        "": "shard 2/2 is missing",
        "again.json": "the same cases",
        "other.json": "is of faulty",
    }.items():
        done = command(f"merge a.json {names}")
        assert (done.exit_code, words in done.stderr) == (2, True)


def test_a_merged_report_keeps_each_fault_once_with_its_pictures(command):
    for shard in (1, 2):
        command(f"run llama {TWO_FAULTS} --examples 50 --shard {shard}/2 --json {shard}.json --html {shard}.html")
    assert command("merge 1.json 2.json --json merged.json --html merged.html").exit_code == 1
    assert sorted(each["pattern"]["ops"] for each in read("merged.json")["findings"]) == [["seq_div"], ["seq_keep"]]
    first, merged = (re.search(r"(?s)<section.*?</section>", Path(f"{n}.html").read_text())[0] for n in (1, "merged"))
    assert first == merged


def test_a_report_of_the_first_format_merges(command):
    done = command(f"merge {ROOT / 'tests/samples/report-format-1.json'} --html r.html")
    assert (done.exit_code, "Wrong shape" in done.stdout) == (1, True)


@pytest.fixture
def suite(command):
    write_case("suite/sound.json")
    write_case("suite/deep/divide.json", {"op": "seq_div", "seq": 0, "d": 2})
    Path("suite/config.json").write_text('{"model_type": "llama"}')


@pytest.mark.usefixtures("suite")
def test_a_folder_of_cases_is_one_table(command):
    assert command("replay suite suite/sound.json --in-process").exit_code == 0
    Path("suite/slip.json").write_text('{"arch": "llama", "ops": [}')
    assert command("replay suite --in-process").exit_code == 2
    assert command("replay suite --in-process --bisect").exit_code == 125
    done = command(f"replay suite {TWO_FAULTS} --bisect --junit r.xml")
    rows = re.findall(r"(?m)^  (\S+json) .*  (passed|failed|inconclusive)", done.stdout)
    assert rows == [("deep/divide.json", "failed"), ("slip.json", "inconclusive"), ("sound.json", "passed")]
    assert [each.get("name") for each in ElementTree.parse("r.xml").iter("testcase")] == [name for name, _ in rows]
    assert (done.exit_code, command(f"replay kvcheck-findings {TWO_FAULTS}").exit_code) == (1, 1)


@pytest.mark.usefixtures("suite")
def test_pytest_collects_a_folder_of_cases_when_asked(pytester, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    pytester.runpytest_subprocess(tmp_path / "suite").assert_outcomes()
    done = pytester.runpytest_subprocess(tmp_path / "suite", f"--kvcheck-target={ADAPTERS}:TwoFaults")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*2  seq_div seq=0 d=2"])
