import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def test_the_examples_pass(pytester):
    examples = {
        f"test_{page.stem.replace('-', '_')}_{i}": code
        for page in PAGES
        for i, code in enumerate(blocks(page, "python"))
        if "def test_" in code
    }
    pytester.makepyfile(**examples)
    pytester.runpytest_subprocess().assert_outcomes(passed=sum(code.count("def test_") for code in examples.values()))


def test_an_architecture_in_a_file_of_its_own_is_listed_made_and_fuzzed(tmp_path):
    code = blocks(ROOT / "docs/extending.md", "python")[0]
    assert len(code.splitlines()) < 60
    (tmp_path / "echo.py").write_text(code, encoding="utf-8")

    def command(line):
        environment = {**os.environ, "KVCHECK_PLUGINS": "echo.py"}
        return subprocess.check_output([sys.executable, "-m", "kvcheck", *line.split()], cwd=tmp_path, env=environment)

    assert {"name": "echo", "memory": "hybrid", "oracle": "exact", "formats": ["gguf"]} in json.loads(
        command("list --json")
    )
    command("make echo -o echo.gguf")
    assert b"passed" in command("run --model echo.gguf --examples 4 --jobs 2")


def test_the_case_example_passes():
    [text] = blocks(ROOT / "docs/cases.md", "json")
    assert kvcheck.replay(kvcheck.parse_case(text)).failure is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_example_engine_fails_without_its_copy(tmp_path, monkeypatch):
    code = blocks(ROOT / "docs/targets.md", "python")[0]
    adapter = code.partition("# The adapter starts here.")[2].partition("def test_")[0]
    assert len([line for line in adapter.splitlines() if line]) <= 20
    (tmp_path / "my_engine.py").write_text(code.replace("past.copy()", "past"), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kvcheck.CheckFailed) as raised:
        kvcheck.check("my_engine:MyTarget", "llama")
    assert [op.name for op in raised.value.case.ops] == ["decode", "seq_cp"]
