"""The faults of the pinned build: each still shows, in kvcheck and in its own C program, and the fuzzer finds it."""

import os
import subprocess
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Kind, SeqCp, SeqRm
from kvcheck.cases.files import parse_unbuilt
from kvcheck.findings.known import load_known
from kvcheck.protocols.setup import suited
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from tests.every_call import EVERY_CALL, decode

pytestmark = pytest.mark.needs("llama.cpp")

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "findings" / "llama.cpp"
KNOWN = ROOT / "known" / "llama.cpp-9222.toml"


@pytest.fixture(scope="module")
def runner():
    with Pool(choose("llama.cpp")) as runner:
        yield runner


@pytest.fixture(scope="module")
def newest(newest_llama_cpp):
    with Pool(choose("llama.cpp", lib=str(newest_llama_cpp))) as runner:
        yield runner


@pytest.fixture
def pinned(runner):
    if runner.target.version != "9222":
        pytest.skip(f"these are the faults of build 9222, and this is {runner.target.version}")
    return runner


def standalone(runner, case, outcome, folder):
    command = runner.target.reproducer(case, outcome, folder).replace("cc ", "cc -Wall -Wextra -Wpedantic -Werror ", 1)
    environment = {**os.environ, "GGML_NO_BACKTRACE": "1"}
    result = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert (folder / "repro").exists(), result.stderr
    return result


@pytest.mark.needs("cc")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_finding_still_fails_and_its_program_shows_it(pinned, tmp_path, path):
    assert_shows(pinned, kvcheck.load_case(path), tmp_path)


@pytest.mark.needs("cc", "newest-llama.cpp")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("newest/*.json")), ids=lambda path: path.stem)
def test_a_finding_of_the_newest_alone_still_fails_and_its_program_shows_it(newest, tmp_path, path):
    assert_shows(newest, suited(parse_unbuilt(path.read_text()), newest.target), tmp_path)


@pytest.mark.parametrize("build", ["pinned", pytest.param("newest", marks=pytest.mark.needs("newest-llama.cpp"))])
def test_each_known_entry_fits_its_own_case(request, build):
    runner = request.getfixturevalue(build)
    entries = load_known(KNOWN.with_stem("llama.cpp-newest") if build == "newest" else KNOWN, runner.target)
    outcomes = {entry: runner.run(entry.case, explain=True) for entry in entries if entry.case and not entry.backends}
    unfit = [e.reason for e, outcome in outcomes.items() if not e.pattern.fits(suited(e.case, runner.target), outcome)]
    assert unfit == []


def assert_shows(runner, case, folder):
    outcome = runner.run(case)
    assert outcome.failure, outcome.unsupported
    result = standalone(runner, case, outcome, folder)
    if outcome.failure.kind is Kind.CRASH:
        assert result.returncode not in (0, 1, 2)
    else:
        assert result.returncode == 1
        shown_by = {Kind.WRONG_LOGITS: "distance(", Kind.WRONG_BOUNDS: "seq_pos_", Kind.WRONG_REFUSAL: "0"}
        assert shown_by[outcome.failure.kind] in result.stdout.partition("FAULT")[2]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shift-rotates-global-layers", "rotated at another layer's rates"),
        ("shift-scales-yarn-keys", "scaled by YaRN's factor again"),
    ],
)
def test_the_explanation_names_the_cause(pinned, name, words):
    assert words in pinned.run(kvcheck.load_case(FOLDER / f"{name}.json"), explain=True).failure.explanation


@pytest.mark.parametrize("path", sorted(FOLDER.glob("older/*.json")), ids=lambda path: path.stem)
def test_a_finding_in_an_older_build_is_fixed(pinned, path):
    outcome = pinned.run(kvcheck.load_case(path))
    assert outcome.failure is None
    assert outcome.tally.n_decodes


@pytest.mark.needs("cc")
@pytest.mark.parametrize(
    ("case", "witnesses"),
    [
        (Case("llama", EVERY_CALL), {"the fresh context", "the reference"}),
        (Case("llama", EVERY_CALL, self_replay=True), {"the fresh context"}),
        (Case("mamba2", (decode(3, 4), SeqRm(0, 1), SeqCp(0, 1))), {"the fresh context"}),
        (Case("gemma3", (decode(*range(99)),), context=ContextOptions(flash_attn=True)), {"the fresh context"}),
    ],
)
def test_the_program_for_a_passing_case_exits_with_0(runner, tmp_path, case, witnesses):
    outcome = runner.run(case)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    result = standalone(runner, case, outcome, tmp_path / "a folder's name")
    assert result.returncode == 0, result.stdout
    assert {line.split(":")[0].removeprefix("distance from ") for line in result.stdout.splitlines()[:-1]} == witnesses


@pytest.mark.needs("cc")
def test_a_message_stays_a_comment_in_the_program(runner, tmp_path):
    case = Case("llama", (decode(3),))
    failure = kvcheck.Failure(Kind.EXCEPTION, "*/ one\n#error two\r#error three \\")
    assert standalone(runner, case, kvcheck.Outcome(runner.run(case).steps, failure), tmp_path).returncode == 0


@pytest.mark.parametrize(
    "name",
    [
        "divide-rotates-backwards",
        "snapshot-loses-shift",
        "keep-spares-other-streams",
        "quantised-shift-crashes",
        "failed-load-leaves-cells",
        "batch-loses-window",
        "remove-all-aborts",
    ],
)
def test_the_fuzzer_finds_a_fault_unaided_when_only_the_others_are_known(pinned, tmp_path, name):
    case, others = kvcheck.load_case(FOLDER / f"{name}.json"), tmp_path / "others.toml"
    (entry,) = [entry for entry in load_known(KNOWN) if entry.case == case]
    parts = KNOWN.read_text().replace('"../', f'"{ROOT.as_posix()}/').split("[[finding]]")
    others.write_text("[[finding]]".join(part for part in parts if f"/{name}.json" not in part))
    (finding,) = kvcheck.find_faults("llama.cpp", case.arch, known=others, examples=2000, max_findings=1).findings
    assert entry.pattern.fits(finding.case, finding.outcome)
    assert len(finding.case.ops) <= 6
    if name == "remove-all-aborts":
        assert "SIGABRT" in finding.failure.message
        assert "GGML_ASSERT(" in finding.failure.details


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba2", "granitehybrid"])
def test_a_run_with_the_known_findings_is_green(pinned, arch):
    result = kvcheck.find_faults("llama.cpp", arch, known=KNOWN, examples=10)
    assert (result.verdict, result.gone) == ("passed", [])
