"""A verdict says what was checked, and a finding blames the right party."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvcheck
from kvcheck import Case, find_faults
from tests.testkit import adapters

ROOT = Path(__file__).parents[2]
ADAPTERS = "tests.testkit.adapters"
REPORTS = "--json r.json --junit r.xml --html r.html"
DECODE = {"op": "decode", "tokens": {"0": [1, 2, 3]}}

posix = pytest.mark.skipif(sys.platform != "linux", reason="it sends Linux's signals")


def case_file(*ops, arch="llama"):
    Path("case.json").write_text(json.dumps({"arch": arch, "ops": ops}))
    return "case.json"


class Picky(adapters.Fixed):
    def open(self, model, options):
        if model.arch == "mamba2" or options.n_seq_max != 3:
            raise kvcheck.Unsupported("not these")
        return super().open(model, options)


def test_a_run_that_skips_most_cases_is_inconclusive_in_every_report(command):
    done = command(f"run llama mamba2 --examples 12 --in-process --target {__name__}:Picky {REPORTS}")
    assert (done.exit_code, "inconclusive on llama: of 12 cases" in done.stderr) == (2, True)
    assert [r["verdict"] for r in json.loads(Path("r.json").read_text())["results"]] == ["inconclusive", "skipped"]
    assert [test[0].tag for test in ElementTree.parse("r.xml").iter("testcase")] == ["error", "skipped"]
    assert "1 inconclusive" in Path("r.html").read_text()
    with pytest.raises(kvcheck.Inconclusive, match="too little was checked on llama"):
        kvcheck.check(Picky(), "llama", examples=12)


def test_a_run_whose_cases_are_mostly_excused_is_inconclusive(tmp_path):
    entry = 'target = "faulty"\narch = "*"\nkind = "wrong refusal"\nreason = "It is always full."'
    (known := tmp_path / "known.toml").write_text(f"[[finding]]\n{entry}")
    result = find_faults(adapters.AlwaysFull(), "llama", examples=4, known=known)
    assert (result.verdict, result.n_excused) == ("inconclusive", 4)


def test_a_replay_passes_if_every_step_was_judged_even_with_no_decode(command):
    assert command(f"replay {case_file({'op': 'seq_rm', 'seq': None})} --in-process").exit_code == 0
    assert command(f"replay {case_file()} --in-process").exit_code == 2


def test_a_replay_with_a_step_that_was_not_sent_is_inconclusive(command):
    line = f"replay {case_file(DECODE, {'op': 'seq_cp', 'src': 0, 'dst': 1})} --target {ADAPTERS}:Quirky --in-process"
    done = command(line)
    assert (done.exit_code, "step 2 was not sent" in done.stderr) == (2, True)
    assert command(f"{line} --strict").exit_code == 1


def test_every_report_names_the_version_the_oracle_and_what_was_never_tried(command):
    done = command(
        f"run llama --examples 2 --in-process --target {ADAPTERS}:Quirky --json r.json --junit r.xml --html r.html"
        " --verbose"
    )
    for text in (done.output, Path("r.xml").read_text(), Path("r.html").read_text()):
        assert all(
            words in text for words in ("faulty 1.0", "judged by the exact oracle", "never tried: seq_cp, n_ctx=")
        )
    assert "quirks avoided (--strict tries them): a copy spoils it" in done.output.splitlines()
    untried = json.loads(Path("r.json").read_text())["results"][0]["untried"]
    assert ("seq_cp" in untried, "decode" in untried) == (True, False)


def test_a_failed_row_shows_the_failure_and_a_finding_how_often_it_replays(command):
    output = command(
        f"run llama --examples 12 --in-process --verbose --target {ADAPTERS}:DivideDoesNothingRight"
    ).output
    assert "5.0e-01 / " in next(line for line in output.splitlines() if "  failed" in line)
    assert "It failed in 5 of 5 replays." in output


def test_a_crash_that_does_not_come_again_is_flaky(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CRASH_NOTE", str(note := tmp_path / "crashed"))
    line = f"run llama --examples 5 --target {ADAPTERS}:CrashesWhenTired"
    done = command(f"{line} --write-known known.toml")
    assert (done.exit_code, "Flaky crash" in done.output, "failed in 0 of 5 replays" in done.output) == (1, True, True)
    note.unlink()
    assert command(f"{line} --known known.toml").exit_code == 0


def test_a_crash_in_a_run_that_the_oracle_needs_is_blamed_on_that_run(command):
    case = case_file({**DECODE, "start": {"0": 5}})
    assert command(f"replay {case} --self-replay --target {ADAPTERS}:CrashesFarOut --json r.json").exit_code == 1
    [finding] = json.loads(Path("r.json").read_text())["findings"]
    assert [op["start"] for op in finding["case"]["ops"]] == [{"0": 2001}]  # the first position at which it crashes


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("assert 'seq_div' not in OPS", "\nconfirmed without kvcheck: sh "),
        ("assert False", "not confirmed, as it fails without the trigger too"),
        ("print('ok')", "not confirmed, as it passes"),
        ("import no_such_engine", "not confirmed, as it ends with status 1 in another way: ModuleNotFoundError"),
    ],
)
def test_a_reproducer_is_run_before_it_is_offered(command, monkeypatch, program, words):
    monkeypatch.setenv("PROGRAM", program)
    case = case_file(DECODE, {"op": "seq_div", "seq": 0, "d": 2})
    assert words in command(f"replay {case} --target {ADAPTERS}:WritesPrograms --in-process").output


@pytest.mark.parametrize(
    ("misdeed", "status", "words"),
    [
        ("exit", 1, "SystemExit: 0"),
        ("tuple", 1, "decode returned a tuple"),
        ("words", 1, "decode returned a str"),
        ("bounds", 1, "bounds should return two whole numbers, not None"),
        ("close", 1, "in close: RuntimeError: it is stuck"),
        ("surrogate", 1, 'adapters.py", line'),
        ("memory", 2, "ran out of memory"),
        ("import", 2, "cannot be imported: ModuleNotFoundError"),
        ("exit in capabilities", 2, "cannot go on after SystemExit"),
        ("no capabilities", 2, "must return a kvcheck.Capabilities"),
        ("hard exit", 1, "exited with status 0"),
        pytest.param("signal", 1, "was killed by signal 37", marks=posix),
        pytest.param("killed", 2, "runs out of memory", marks=posix),
    ],
)
def test_whatever_an_adapter_does_gives_a_finding_or_a_message(command, monkeypatch, misdeed, status, words):
    monkeypatch.setenv("MISDEED", misdeed)
    flags = "--junit r.xml --html r.html --json r.json" + " --in-process" * (
        misdeed not in ("hard exit", "signal", "killed")
    )
    done = command(f"replay {case_file(DECODE)} --target {ADAPTERS}:Unruly {flags}")
    assert (done.exit_code, words in done.output) == (status, True), done.output
    assert "\x1b" not in done.output
    assert str(Path(kvcheck.__file__).parent) not in done.output
    if status == 1:
        assert ElementTree.parse("r.xml").find(".//failure") is not None


@posix
def test_a_segfault_in_process_says_that_isolated_exists(monkeypatch):
    monkeypatch.setenv("MISDEED", "segfault")
    code = f"import kvcheck; kvcheck.check('{ADAPTERS}:Unruly', 'llama')"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert "set_isolated_True" in done.stderr


def test_a_hang_in_process_says_that_isolated_exists(monkeypatch, capsys):
    monkeypatch.setenv("MISDEED", "slow")
    kvcheck.replay(Case("llama", (kvcheck.Clear(),)), adapters.Unruly(), timeout=0.01)
    assert "`isolated = True`" in capsys.readouterr().err


@pytest.mark.needs("transformers")
def test_an_engine_that_cannot_be_imported_is_no_finding(command, tmp_path, monkeypatch):
    (tmp_path / "transformers.py").write_text("raise OSError('libtorch.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    done = command("run llama --target transformers")
    assert (done.exit_code, "installed, but cannot be imported: OSError" in done.stderr) == (2, True)


@pytest.mark.needs("transformers")
def test_an_architecture_that_transformers_lacks_gets_no_advice_for_llama_cpp(command, monkeypatch):
    monkeypatch.delenv("KVCHECK_LLAMA_CPP", raising=False)
    done = command("run qwen2_vl --target transformers --in-process")
    assert (done.exit_code, "--lib" in done.stderr) == (2, False)
