"""The manual's examples, commands and links. An endpoint and `git bisect` have tests of their own."""

import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import kvcheck
from kvcheck.cli import app
from kvcheck.findings.known import load_known

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"-lib ": "llama.cpp", "install-newest": "newest-llama.cpp"} | {
    name: name
    for name in (
        "transformers",
        "mlx-lm",
        "vllm",
        "vllm-engine",
        "lmcache",
        "sglang",
        "openvino",
        "mistral.rs",
        "onnxruntime",
    )
}
OTHER_PROGRAMS_FLAGS = {
    "--enable-prompt-tokens-details",
    "--enable-cache-report",
    "--help",
    "--require",
    "--dear",
    "--kvcheck-with",
    "--cache-reuse",
    "--swa-full",
    "--context-shift",
}
BRIEFLY = {
    r" all\b": " 'mamba*'",
    r" --time \d+": "",
    r"kvcheck run(?= --(?!model|set like)|$)": "kvcheck run llama",
    r"(kvcheck run .*)": r"\1 --examples 2 --length 2 --jobs 1",
    r"(kvcheck reuse .*)": r"\1 --set n_ctx=256",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def shown(page, text, *values):
    marks = pytest.mark.needs(*(name for word, name in NEEDS.items() if word in text))
    return pytest.param(*values, marks=marks, id=f"{page.stem}: {text[:60]}")


def briefly(line):
    for pattern, shorter in BRIEFLY.items():
        line = re.sub(pattern, shorter, line)
    return line


def scripts():
    for page in PAGES:
        for text in blocks(page, "sh"):
            if lines := re.findall(r"(?m)^(?:\w+=\S+ )?(?:kvcheck|pytest) (?!.*--url).*?(?= +#|$)", text):
                yield shown(page, "; ".join(lines), lines)


def transcripts():
    for page in PAGES:
        for line, _, output in (text.partition("\n") for text in blocks(page, "console")):
            yield shown(page, line, line.removeprefix("$ "), output)


@pytest.fixture
def shell(tmp_path):
    """Runs a line in a folder that has every file which the manual supposes."""
    for name in ("known", "findings", "examples", "ci"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "examples/my_engine.py", tmp_path)
    for name in ("my-model.gguf", "models/a.gguf"):
        kvcheck.tiny_model("llama").save(tmp_path / name)
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/a.json").write_text('{"arch": "llama", "ops": [{"op": "decode", "tokens": {"0": [1]}}]}')

    def run(line):
        if "-lib " in line:
            build = str(kvcheck.load_target("llama.cpp").build.library)
            line = re.sub(r"(?<=-lib )\w+", lambda _: shlex.quote(build), line)
        line = line.replace("old-env/bin/python", shlex.quote(sys.executable))
        line = re.sub(
            r"(^| )(?=kvcheck |pytest )", lambda at: f"{at[1]}{shlex.quote(sys.executable)} -m ", line, count=1
        )
        return subprocess.run(line, shell=True, cwd=tmp_path, text=True, capture_output=True, check=False)

    return run


@pytest.mark.parametrize("lines", [*scripts()])
def test_the_commands_run(shell, lines):
    """Two cases may be too few for a verdict, and another engine has faults, unless they are known or old."""
    for line in map(briefly, lines):
        done = shell(line)
        may_find = any(word in line for word in NEEDS) and not re.search("--known|--baseline", line)
        is_too_brief = re.match(r"(?s)kvcheck: inconclusive.*(there were no hits|gave no logprob)", done.stderr)
        has_found = done.returncode == 1 and may_find and re.search(r"(?m)^(failed: [1-9]|replay: )", done.stdout)
        assert done.returncode == 0 or has_found or is_too_brief, f"{line}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, f"{line}\n{done.stderr}"


@pytest.mark.parametrize(("line", "output"), [*transcripts()])
def test_a_command_prints_what_is_shown(shell, line, output):
    def gist(text):
        return re.sub(r"\d\.\d+e-\d+", "", text)  # tolerances follow the machine's rounding

    printed = gist(shell(line).stdout)
    assert [each for each in gist(output).splitlines() if each not in printed] == [], printed


def test_the_python_examples_pass(pytester):
    examples = [code for page in PAGES for code in blocks(page, "python") if "def test_" in code and "import" in code]
    examples += [path.read_text(encoding="utf-8") for path in (ROOT / "examples").glob("*.py")]
    pytester.makepyfile(**{f"test_{i}": code for i, code in enumerate(examples)})
    pytester.runpytest_subprocess().assert_outcomes(passed=sum(code.count("def test_") for code in examples))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_and_flags_that_are_shown_exist(page):
    text, ext = page.read_text(encoding="utf-8"), "kvengine.ext" if page.stem == "kvengine" else "kvcheck.ext"
    for name in re.findall(r"(?<=`)(?:kvcheck|kvengine|ext)\.[\w.]*\w", text):
        if name not in ("kvcheck.targets", "kvengine.architectures"):  # groups of entry points
            pkgutil.resolve_name(re.sub("^ext", ext, name))
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    shown = set(re.findall(r"(?<=`)--[a-z-]+", prose(page))) - OTHER_PROGRAMS_FLAGS
    assert shown <= flags


def test_the_stored_forms_are_valid(tmp_path):
    memory, serving = map(kvcheck.parse_case, blocks(ROOT / "docs/reference.md", "json"))
    assert (kvcheck.replay(memory).failure, kvcheck.replay(serving, "server").failure) == (None, None)
    (tmp_path / "known.toml").write_text(*blocks(ROOT / "docs/reference.md", "toml"), encoding="utf-8")
    assert len(load_known(tmp_path / "known.toml")) == 1


def test_an_architecture_in_a_file_of_its_own_is_listed_made_and_fuzzed(shell):
    def command(line):
        return shell(f"KVCHECK_PLUGINS=examples/echo.py kvcheck {line}").stdout

    listed = json.loads(command("list --json"))
    assert {"name": "echo", "memory": "hybrid", "oracle": "exact", "formats": ["gguf"]} in listed
    command("make echo -o echo.gguf")
    assert "passed" in command("run --model echo.gguf --examples 4 --jobs 2")


def test_the_example_engine_fails_without_its_copy(tmp_path, monkeypatch):
    code, adapter = (
        (ROOT / "examples/my_engine.py").read_text("utf-8"),
        blocks(ROOT / "docs/your-engine.md", "python")[0],
    )
    assert code.endswith(adapter)
    assert len([line for line in adapter.splitlines() if line]) <= 20
    (tmp_path / "edited_engine.py").write_text(code.replace("past.copy()", "past"), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kvcheck.CheckFailed) as raised:
        kvcheck.check("edited_engine:MyTarget", "llama")
    assert sorted(op.name for op in raised.value.case.ops) == ["decode", "seq_cp"]


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("findings/*/README.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", prose(target)) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        return target.exists() and (not anchor or anchor in anchors)

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_counts_the_faults_in_the_catalogues():
    rows = re.findall(r"(?m)^\| \[.*?\) \| (`.*?) \| (\d+) \| (\d+) in ", prose(ROOT / "README.md"))
    counted = {}
    for targets, n_faults, n_still in rows:
        for name in re.findall("`(.*?)`", targets):
            page = ROOT / "findings" / name / "README.md"
            counted[name] = page.read_text(encoding="utf-8") if page.exists() else ""
        texts = [counted[name] for name in re.findall("`(.*?)`", targets)]
        assert sum(text.count("\n### ") for text in texts) == int(n_faults), targets
        assert sum(text.partition("\n## Fixed")[0].count("\n### ") for text in texts) == int(n_still), targets
    assert {page.parent.name for page in ROOT.glob("findings/*/README.md")} <= counted.keys()
