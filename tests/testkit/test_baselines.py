"""Did my change break anything, and which commit did?"""

import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import kvcheck
from kvcheck.registry.choice import choose
from kvcheck.report.text import describe_baseline
from kvcheck.search.loop import replay_into
from kvcheck.workers.pool import Pool
from tests.testkit import adapters

ROOT = Path(__file__).parents[2]
DIVIDE = {"arch": "llama", "ops": [{"op": "decode", "tokens": {"0": [1, 2]}}, {"op": "seq_div", "seq": 0, "d": 2}]}
ADAPTER = """
import kvcheck
import my_engine


class Target(kvcheck.EngineTarget):
    name, version = "mine", my_engine.VERSION

    def open(self, model, options):
        session = super().open(model, options)
        for name in my_engine.IGNORED:
            setattr(session, name, lambda *arguments: None)
        return session
"""


def compare(new, old, arch="llama", **options):
    return kvcheck.find_faults(new(), arch, baseline=old(), **{"examples": 25, **options})


def ops_of(findings):
    return [finding.pattern.ops for finding in findings]


def test_a_faulty_build_against_itself_passes_and_is_searched_past():
    result = compare(adapters.WrongAfterCopyToo, adapters.WrongAfterCopyToo)
    assert (result.verdict, sorted(ops_of(result.old)), result.fixed) == ("passed", [("seq_cp",), ("seq_div",)], [])
    assert (result.n_excused, result.tally.n_decodes > 100) == (0, True)


def test_new_old_and_fixed_are_told_apart():
    result = compare(adapters.TwoFaults, adapters.WrongAfterCopyToo, examples=40)
    assert (ops_of(result.findings), ops_of(result.old)) == ([("seq_keep",)], [("seq_div",)])
    assert ops_of(result.fixed) == [("seq_cp",)]
    assert len(result.findings[0].case.ops) <= 2


def test_a_regression_in_the_call_of_an_old_fault_is_shrunk_while_it_stays_new():
    new, old = adapters.WrongAfterDivideByThreeToo, adapters.DivideDoesNothingRight
    [finding] = compare(new, old, examples=10, max_findings=1).findings
    assert [op.d for op in finding.case.ops if op.name == "seq_div"] == [3]
    assert finding.failure.kind == "wrong bounds"


@pytest.mark.parametrize(("new", "kind"), [("DivideDoesNothingRight", "wrong logits"), ("AbortsOnClearToo", "crash")])
def test_an_old_fault_is_old_though_the_baseline_crashes_after_it(new, kind):
    ops = [*DIVIDE["ops"], {"op": "decode", "tokens": {"0": [3]}}, {"op": "clear"}]
    case, result = kvcheck.parse_case(json.dumps({**DIVIDE, "ops": ops})), kvcheck.Result("llama")
    choices = [choose(f"{adapters.__name__}:{name}") for name in (new, "AbortsOnClearToo")]
    with Pool(choices[0]) as pool, Pool(choices[1]) as baseline:
        replay_into(result, pool, case, (), baseline)
    assert (result.findings, result.old[0].failure.kind) == ([], kind)


def test_a_build_that_always_fails_as_its_baseline_does_is_inconclusive():
    assert compare(adapters.AlwaysFull, adapters.AlwaysFull, examples=5).verdict == "inconclusive"


def test_a_model_that_only_the_baseline_runs_is_not_skipped():
    [finding] = compare(adapters.LacksMamba, adapters.Fixed, "mamba2", examples=3).findings
    assert (finding.failure.kind, finding.failure.message) == ("lost support", "no such model")
    assert compare(adapters.LacksMamba, adapters.LacksMamba, "mamba2", examples=3).verdict == "skipped"


def test_a_fault_in_a_model_that_the_baseline_lacks_is_new():
    [finding] = compare(adapters.DropsARow, adapters.LacksMamba, "mamba2", max_findings=1).findings
    assert finding.in_baseline.unsupported == "no such model"


def test_a_fault_in_a_call_that_the_baseline_lacks_is_new_and_says_so():
    class NoKeep(adapters.Fixed):
        def capabilities(self, model, options):
            return dataclasses.replace(super().capabilities(model, options), ops=("decode", "seq_div"))

    findings = compare(adapters.TwoFaults, NoKeep).findings
    lacks = {finding.pattern.ops: finding.in_baseline.unsupported for finding in findings}
    assert (lacks["seq_div",], "seq_keep" in lacks["seq_keep",]) == (None, True)


def test_a_crash_that_never_comes_again_is_neither_new_nor_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("CRASH_NOTE", str(tmp_path / "crashed"))
    result = kvcheck.find_faults(
        f"{adapters.__name__}:CrashesWhenTired", "llama", baseline=adapters.Fixed(), examples=6
    )
    assert (result.verdict, [each.standing for each in result.old]) == ("inconclusive", ["unclear"])


@pytest.fixture
def environments(tmp_path, monkeypatch):
    """Ours has version 2 of an engine. The other is empty, and the test gets its site-packages."""
    venv.create(tmp_path / "old", symlinks=sys.platform != "win32")
    (tmp_path / "adapter.py").write_text(ADAPTER)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/my_engine.py").write_text("VERSION, IGNORED = '2', ['seq_div', 'seq_keep']")
    monkeypatch.syspath_prepend(tmp_path / "new")
    yield Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "old"}))
    for name in ("adapter", "my_engine"):
        sys.modules.pop(name, None)


def test_a_baseline_in_another_environment_needs_only_its_engine(command, environments):
    line = "run llama --target adapter:Target --baseline-python old --examples 40 --jobs 1 --json r.json --summary r.md"
    lacking = command(line)
    assert (lacking.exit_code, "the baseline" in lacking.stderr, "my_engine" in lacking.stderr) == (2, True, True)

    (environments / "my_engine.py").write_text("VERSION, IGNORED = '1', ['seq_div', 'clear']")
    done, report = command(line), json.loads(Path("r.json").read_text())
    assert (done.exit_code, report["version"], report["baseline"]) == (1, "2", "1")
    found = [{each["pattern"]["ops"][0] for each in report[key]} for key in ("findings", "old", "fixed")]
    assert found == [{"seq_keep"}, {"seq_div"}, {"clear"}]
    assert "The baseline, 1, passes." in done.stdout
    assert f"1 new, 1 fixed, {len(report['old'])} old against 1" in Path("r.md").read_text()

    Path("divide.json").write_text(json.dumps(DIVIDE))
    old = command("replay divide.json --target adapter:Target --baseline-python old")
    assert (old.exit_code, "Also in the baseline, on llama: A division of positions leaves" in old.stdout) == (0, True)


@pytest.mark.parametrize(
    ("engine", "status", "said"),
    [
        ("VERSION, IGNORED = '1', []", 1, "It starts to fail between 1 and 2."),
        ("VERSION, IGNORED = '1', ['seq_div']", 1, "It fails on all."),
        ("raise ImportError('it is broken')", 1, "It fails on all that could be checked."),
    ],
)
def test_a_replay_in_several_environments_says_which_have_the_fault(command, environments, engine, status, said):
    (environments / "my_engine.py").write_text(engine)
    venv.create("later", symlinks=sys.platform != "win32")
    later = Path(sysconfig.get_path("purelib", vars={"base": Path("later").absolute()}))
    (later / "my_engine.py").write_text("VERSION, IGNORED = '2', ['seq_div']")
    Path("divide.json").write_text(json.dumps(DIVIDE))
    done = command("replay divide.json --target adapter:Target --python old --python later")
    assert (done.exit_code, said in done.stdout, "  wrong " in done.stdout) == (status, True, True), done.output


def test_a_replay_passes_only_if_every_environment_was_checked(command, environments):
    Path("divide.json").write_text(json.dumps(DIVIDE))
    line = "replay divide.json --target adapter:Target --python old"
    assert (command(line).exit_code, command(f"{line} --bisect").exit_code) == (2, 125)
    (environments / "my_engine.py").write_text("VERSION, IGNORED = '1', []")
    assert (command(line).exit_code, "It passes on all." in command(line).stdout) == (0, True)
    assert "--json cannot be given with --python" in command(f"{line} --json r.json").stderr


@pytest.mark.skipif(not shutil.which("git"), reason="git is not on PATH")
def test_git_bisect_finds_the_commit_and_skips_a_build_that_cannot_be_judged(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *identity, *arguments], cwd=tmp_path, text=True, capture_output=True, check=True)

    (tmp_path / "adapter.py").write_text(ADAPTER)
    (tmp_path / "case.json").write_text(json.dumps(DIVIDE))
    git("init")
    for number, ignored in enumerate(["[]", "[]", "does not build", "[]", "['seq_div']", "['seq_div']"]):
        (tmp_path / "my_engine.py").write_text(f"VERSION = '{number}'\nIGNORED = {ignored}")
        git("add", "my_engine.py")
        git("commit", "-m", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~5")
    replay = "-B -m kvcheck replay case.json --target adapter:Target --in-process --bisect"
    git("bisect", "run", sys.executable, *replay.split())
    log = git("bisect", "log").stdout.splitlines()
    assert (log[-1].startswith("# first bad commit"), log[-1].endswith("change 4")) == (True, True)
    assert [line[-8:] for line in log if line.startswith("# skip")] == ["change 2"]


def test_a_mistyped_option_is_no_bad_commit():
    line = [sys.executable, "-m", "kvcheck", "replay", "case.json", "--bisect", "--traget", "x"]
    assert subprocess.run(line, capture_output=True, check=False).returncode == 125


class DividesWronglyAndLacksQwen(adapters.DivideDoesNothingRight):
    def open(self, model, options):
        if model.arch == "qwen2":
            raise kvcheck.Unsupported("no such model")
        return super().open(model, options)


def test_a_new_architecture_is_blamed_for_its_own_fault_and_not_for_an_inherited_one():
    class AddsQwen(adapters.DivideDoesNothingRight):
        def open(self, model, options):
            session = super().open(model, options)
            session.seq_keep = session.bounds if model.arch == "qwen2" else session.seq_keep
            return session

    result = compare(AddsQwen, DividesWronglyAndLacksQwen, "qwen2")
    assert [(each.pattern.ops, each.carried_to) for each in result.old] == [(("seq_div",), "llama")]
    assert ops_of(result.findings) == [("seq_keep",)]
    assert "cannot run it, so this is no regression" in describe_baseline(result.findings[0], "1")


@pytest.mark.parametrize(("new", "old", "standing"), [(2, 12, "new"), (1, 4, "new"), (2, 2, "old"), (3, 2, "old")])
def test_a_fault_that_races_is_compared_by_its_rates(new, old, standing):
    class Races(adapters.Faulty):
        """In one context of so many."""

        def __init__(self, period, phase):
            super().__init__()
            self.turns = itertools.cycle([turn == phase % period for turn in range(period)])

        def damage(self, session):
            if next(self.turns):
                adapters.DivideDoesNothingRight.damage(self, session)

    case, result = kvcheck.parse_case(json.dumps(DIVIDE)), kvcheck.Result("llama")
    with Pool(Races(new, 0)) as pool, Pool(Races(old, 1)) as baseline:
        replay_into(result, pool, case, (), baseline)
    [finding, *_] = [*result.findings, *result.old]
    assert (finding.standing, finding.rates[2] >= 20) == (standing, True)
