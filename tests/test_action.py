"""The GitHub action, and the manual's workflows."""

import os
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WORKFLOWS = re.findall(r"(?ms)^```yaml\n(.*?)^```", (ROOT / "docs/check-a-change.md").read_text(encoding="utf-8"))


def complaints(folder, workflow):
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    shutil.copy(ROOT / "action.yml", folder)
    (folder / ".github/workflows").mkdir(parents=True, exist_ok=True)
    (folder / ".github/workflows/gate.yml").write_text(workflow, encoding="utf-8")
    done = subprocess.run(["actionlint"], cwd=folder, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def test_a_gate_is_five_lines_and_a_sweep_ten():
    gate, sweep = (len(workflow.splitlines()) for workflow in WORKFLOWS)
    assert (gate, sweep <= 10) == (5, True)


@pytest.mark.needs("actionlint")
@pytest.mark.parametrize("workflow", WORKFLOWS, ids=["gate", "sweep"])
def test_actionlint_accepts_the_workflow_and_its_inputs(tmp_path, workflow):
    assert complaints(tmp_path, workflow.replace("OWNER/kvcheck@main", "./")) == ""


@pytest.mark.needs("actionlint")
def test_actionlint_accepts_the_steps_of_the_action(tmp_path):
    """It reads the steps of workflows alone, so they are put into one."""
    head, steps = (ROOT / "action.yml").read_text(encoding="utf-8").split("runs:\n  using: composite\n")
    inputs = "".join(f"      {name}: {{type: string}}\n" for name in re.findall(r"(?m)^  (\w+):$", head))
    workflow = f"on:\n  workflow_call:\n    inputs:\n{inputs}jobs:\n  gate:\n    runs-on: ubuntu-latest\n"
    assert complaints(tmp_path, workflow + textwrap.indent(steps, "  ")) == ""
    assert "inputs.shards" in complaints(tmp_path, workflow + textwrap.indent(steps, "  ").replace(".shard", ".shards"))


@pytest.mark.skipif(os.name != "posix", reason="the action runs in bash")
@pytest.mark.parametrize(
    ("target", "baseline", "wanted"),
    [
        ("llama-server", "main", "--target llama-server --lib new --baseline-lib old --seed 7"),
        ("llama.cpp", "", "--target llama.cpp --lib new --seed 7"),
        ("vllm", "main", "--target vllm --baseline-python old.env/bin/python --seed 7"),
    ],
)
def test_the_action_builds_each_tree_and_runs_kvcheck(tmp_path, target, baseline, wanted):
    """`python -m venv` is a script here, whose environment holds a pip and a kvcheck that print their arguments."""
    fake = 'mkdir -p "$3/bin"; for n in pip kvcheck; do ln -s "$(type -P echo)" "$3/bin/$n"; done'
    for name in ("new", "old", "bin"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/python").write_text(f"#!/usr/bin/env bash\n{fake}", encoding="utf-8")
    (tmp_path / "bin/python").chmod(0o755)
    given = {"TARGET": target, "BASELINE": baseline, "SHARD": "2/4", "BUILD": "touch built", "ARGUMENTS": "m* --quick"}
    github = {"GITHUB_RUN_NUMBER": "7", "GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary"}
    environment = {**given, **github, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    (tmp_path / "matches-the-pattern").touch()
    done = subprocess.run(ROOT / "ci/action", cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert f"run {wanted} --shard 2/4 --summary summary" in done.stdout
    assert done.stdout.endswith(" m* --quick\n")
    assert [(tmp_path / tree / "built").exists() for tree in ("new", "old")] == [True, bool(baseline)]
    assert (tmp_path / "output").read_text(encoding="utf-8") == f"artifact=kvcheck-{target}-2-of-4\n"
