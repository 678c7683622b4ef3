"""A stranger's target: registered by a package of its own, with arguments, a baseline and a reproducer."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Request, ServerOptions, Token, Update, Wait
from kvcheck.ext import Completion, Slots

ROOT = Path(__file__).parents[2]
TOY = ROOT / "examples/toy-server"
DIVIDE = {"arch": "llama", "ops": [{"op": "decode", "tokens": {"0": [1, 2]}}, {"op": "seq_div", "seq": 0, "d": 2}]}
PLUGIN = """
from pathlib import Path
from typing import Literal

import kvcheck

Engine = type(kvcheck.load_target("engine"))


class Picky(Engine):
    name = "picky"

    def __init__(
        self,
        ignored: tuple[str, ...] = (),
        depth: int = 1,
        fast: bool = False,
        mode: Literal["a", "b"] = "a",
        home: Path | None = None,
        ratio=0.5,
    ):
        super().__init__()
        self.ignored, self.given = ignored, (depth, fast, mode, home, ratio)

    def open(self, model, options):
        session = super().open(model, options)
        for name in self.ignored:
            setattr(session, name, lambda *arguments: None)
        return session


class Needy(Picky):
    def __init__(self, *, licence: str):
        super().__init__()


class Absent(Picky):
    distribution, install = "no-such-engine", "ask its makers"
"""
APART = """
import kvcheck


class Apart:
    name, distribution = "apart", "my-engine"

    def capabilities(self, model, options):
        return kvcheck.Capabilities(ops=("decode", "seq_div"))

    def open(self, model, options):
        import my_engine
        from kvcheck.targets.engine import EngineTarget

        session = EngineTarget().open(model, options)
        session.seq_div = session.seq_div if my_engine.DIVIDES else lambda *arguments: None
        return session
"""


def install(site, name, version="1", targets=None, **modules):
    """As pip would."""
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = [f"{target} = {reference}" for target, reference in (targets or {}).items()]
    (record / "entry_points.txt").write_text("\n".join(("[kvcheck.targets]", *lines)))
    for module, code in modules.items():
        (site / f"{module}.py").write_text(code)


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = tmp_path / "site"
    targets = {name: f"my_plugin:{name.title()}" for name in ("picky", "needy", "absent")}
    install(site, "my-plugin", targets=targets, my_plugin=PLUGIN)
    install(site, "bad-plugin", targets={"bad": "bad_plugin:X", "engine": "bad_plugin:X"}, bad_plugin="1 / 0")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    yield site
    for name in ("my_plugin", "toy_target", "apart", "my_engine"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "given",
    [
        {"depth": "3", "fast": "TRUE", "mode": "b", "home": "there", "ratio": "2"},
        {"depth": 3, "fast": True, "mode": "b", "home": Path("there"), "ratio": 2.0},
    ],
)
def test_arguments_are_read_as_their_annotations_say(site, given):
    assert kvcheck.load_target("Picky", **given).given == (3, True, "b", Path("there"), 2.0)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--target picky --with dept=2", "no argument 'dept'; it takes ignored, depth, fast, mode, home, ratio"),
        ("--target picky --with depth=deep", "depth must be a whole number, not 'deep'"),
        ("--target picky --with fast=maybe", "fast must be true or false"),
        ("--target picky --with mode=c", "mode must be one of a, b, not 'c'"),
        ("--target picky --with depth", "--with takes NAME=VALUE"),
        ("--target picky --with depth=1 --with depth=2", "--with depth is given twice"),
        ("--with backend=cpu --backend simulated", "backend is given twice"),
        ("--target picky --baseline-with mode=c", "the baseline: mode must be one of a, b"),
        ("--target needy", "needy needs --with licence=VALUE"),
        ("--target absent", "no-such-engine is not installed. To get it: ask its makers"),
        ("--target bad", "the target bad cannot be loaded: ZeroDivisionError"),
        ("--target pikcy", "Did you mean picky"),
        ("--target server --backend cuda", "unknown backend 'cuda'"),
        ("--with depth=2", "engine has no argument 'depth'; it takes backend. That one needs --target picky or absent"),
    ],
)
def test_a_wrong_name_or_value_lists_the_right_ones(site, command, line, words):
    done = command(f"run llama {line}")
    assert (done.exit_code, words in done.stderr) == (2, True), done.output


def test_an_argument_reaches_the_workers_the_baseline_and_the_replay_command(site, command):
    Path("divide.json").write_text(json.dumps(DIVIDE))
    replay = "replay divide.json --target picky --with ignored=clear,seq_div"
    found = command(f"{replay} --baseline-with ignored=clear")
    assert (found.exit_code, "passes." in found.output) == (1, True)
    assert command(found.output.partition("replay: kvcheck ")[2].splitlines()[0]).exit_code == 1
    assert command(f"{replay} --baseline-with depth=2").exit_code == 0


def test_python_and_pytest_take_the_same_arguments(site, pytester):
    case, faulty = pytester.makefile(".json", divide=json.dumps(DIVIDE)), {"ignored": ["seq_div"]}
    assert kvcheck.replay(case, "picky", arguments=faulty).failure.kind == "wrong bounds"
    result = kvcheck.find_faults("picky", "llama", examples=10, arguments=faulty, baseline_arguments={"depth": 2})
    assert (result.findings, result.old[0].pattern.ops) == ([], ("seq_div",))
    pytester.runpytest("--kvcheck-target=picky", "--kvcheck-with=depth=2").assert_outcomes(passed=1)
    pytester.runpytest("--kvcheck-target=picky", "--kvcheck-with=ignored=seq_div").assert_outcomes(failed=1)


def test_a_plugin_is_lent_to_a_baseline_that_has_only_its_engine(site, command, tmp_path):
    install(site, "apart", targets={"apart": "apart:Apart"}, apart=APART)
    install(site, "my-engine", "2", my_engine="DIVIDES = False")
    venv.create(tmp_path / "old", symlinks=sys.platform != "win32")
    old = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "old"}))
    install(old, "my-engine", "1", my_engine="DIVIDES = True")
    Path("divide.json").write_text(json.dumps(DIVIDE))
    done = command("replay divide.json --target apart --baseline-python old")
    assert (done.exit_code, "apart 2 against 1" in done.output, "1, passes." in done.output) == (1, True, True)


def test_a_plugin_that_holds_its_own_engine_is_never_its_own_baseline(site, command, tmp_path):
    venv.create(tmp_path / "old", symlinks=sys.platform != "win32")
    done = command("run llama --target picky --baseline-python old")
    assert (done.exit_code, "No module named 'my_plugin'" in done.stderr) == (2, True)


def test_the_listing_has_every_target_and_imports_no_engine(site):
    code = (
        "import sys, kvcheck.commands as c; c.call('targets', {'as_json': True}); print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "mlx", "mlx_lm", "vllm", "cupy"} & set(done.stderr.split())
    listed = {each["name"]: each for each in json.loads(done.stdout)}
    assert (listed["engine"]["level"], listed["engine"]["version"]) == ("memory", "0.1.0")
    assert listed["llama-server"]["level"] == "serving"
    assert listed["picky"]["arguments"][1:5] == ["depth=1", "fast=False", "mode=a", "home"]
    assert (listed["absent"]["version"], listed["absent"]["install"]) == ("", "ask its makers")
    assert "ZeroDivisionError" in listed["bad"]["trouble"]


def test_a_plugin_that_cannot_be_imported_spoils_no_other_target(site, command):
    assert command("run llama --examples 1 --length 2").exit_code == 0
    assert "ZeroDivisionError" in command("targets").output


def test_the_example_package_checks_its_server_against_a_baseline(site, command):
    project = tomllib.loads((TOY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    install(site, project["name"], targets=project["entry-points"]["kvcheck.targets"])
    shutil.copytree(TOY, site, dirs_exist_ok=True)
    assert command("run llama --target toy --examples 2 --length 6 --jobs 1").exit_code == 0

    server = (TOY / "toy_server.py").read_text(encoding="utf-8")
    Path("new.py").write_text(server.replace("seq_rm(0, reused)", "seq_rm(0, reused and reused + 1)"))
    ops = (Request("a", (1, 2, 3)), Wait(), Request("b", (1, 2, 4)))
    kvcheck.save_case(Case("llama", ops, context=ServerOptions()), "case.json")
    done = command(f"replay case.json --target toy --with program=new.py --baseline-with program={site}/toy_server.py")
    assert (done.exit_code, "passes." in done.output, "confirmed without kvcheck" in done.output) == (1, True, True)

    [program] = Path("kvcheck-findings").glob("*/reproduce.py")
    Path("new.py").write_text(server)
    alone = "import runpy, sys; sys.modules['kvcheck'] = None; runpy.run_path('reproduce.py', run_name='__main__')"
    subprocess.run([sys.executable, "-c", alone], cwd=program.parent, check=True)


class Scheduled:
    """A scheduler with no model. It names a slot by the tokens that lead to it."""

    name = "scheduled"

    def __init__(self, reads=True):
        self.reads = reads

    def options(self, model):
        return {}

    def features(self, model, options):
        return kvcheck.Features(capacity=32, as_worker=True)

    def start(self, model, options):
        self.slots, self.waiting = Slots(), []
        return self

    def send(self, query):
        self.slots.completions[query.id] = completion = Completion(query)
        self.waiting.append(completion)

    def step(self):
        completion = self.waiting.pop(0)
        completion.grow(completion.query.length)
        text, n_prompt = completion.tokens, len(completion.query.prompt)
        places = [tuple(text[: n + 1]) for n in range(len(text))]
        reused = next((n for n, place in enumerate(places[:n_prompt]) if place not in self.slots.held), n_prompt)
        self.slots.write(places[reused:], completion, reused)
        if self.reads:
            self.slots.expect(places, completion)
        return [Update(completion.query.id, [*map(Token, text[n_prompt:])], reused=reused, ended=True)]

    def abort(self, id):
        pass

    def counts(self):
        return self.slots.counts()

    def close(self):
        pass


def test_any_scheduler_can_be_checked_through_slots():
    ops = (Request("a", (1, 2, 3)), Wait(), Request("b", (9, 2, 3)))
    assert kvcheck.check(Scheduled(), "llama", examples=3).checks["blocks", ""] > 100

    class Mixed(Scheduled):
        def step(self):
            self.slots.held[9,] = self.slots.held.get((1,), "zeros")
            return super().step()

    failure = kvcheck.run_case(Mixed(), Case("llama", ops, context=ServerOptions())).failure
    assert (failure.kind, failure.message, failure.leaks) == ("wrong blocks", "a token reads another text", True)
    assert failure.explanation == "Request b reads its position 0 in slot (9,), and finds position 0 of request a."


def test_a_worker_that_compares_nothing_does_not_pass():
    assert kvcheck.find_faults(Scheduled(reads=False), "llama", examples=3).verdict == "inconclusive"
