import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvengine
from kvcheck import tiny_model

ROOT = Path(__file__).parents[2]
SAMPLE = str(ROOT / "tests/samples/case-format-1.json")
ADAPTERS = "tests.testkit.adapters"


def test_a_verbose_run_has_a_table_and_leaves_nothing_behind(command, tmp_path):
    done = command("run --examples 3 --verbose")
    assert done.exit_code == 0
    rows = re.findall(r"(?m)^ +(\w+) +(\w+) +\d+ +\S+e-\d+ / \S+e-\d+ +passed", done.output)
    assert rows == [
        ("llama", "kv"),
        ("gemma3", "iswa"),
        ("deepseek32", "sparse"),
        ("qwen3vl", "kv"),
        ("mamba2", "recurrent"),
        ("granitehybrid", "hybrid"),
    ]
    assert not list(tmp_path.iterdir())


def test_a_finding_is_written_replayed_accepted_and_seen_to_be_fixed(command):
    run = f"run llama mamba2 --examples 12 --target {ADAPTERS}:"
    Path("known.toml").write_text("# my own note\n")
    found = command(f"{run}DivideDoesNothingRight --write-known known.toml --json r.json --junit r.xml")
    assert found.exit_code == 1
    assert "also in: mamba2" in found.output
    [replay] = re.findall(r"(?m)^replay: kvcheck (.*)$", found.output)
    assert command(replay).exit_code == 1
    assert command(f"{replay} --known known.toml").exit_code == 0
    assert command(f"replay {shlex.split(replay)[1]}").exit_code == 0
    assert kvengine.Model.load(Path(shlex.split(replay)[1]).with_name("model.gguf")).arch == "llama"

    [finding] = json.loads(Path("r.json").read_text())["findings"]
    assert (finding["archs"], finding["pattern"]["ops"]) == (["llama", "mamba2"], ["seq_div"])
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("testcase/failure"))) == ("2", "2", 2)

    assert Path("known.toml").read_text().startswith("# my own note\n")
    assert command(f"{run}DivideDoesNothingRight --known known.toml --seed 1").exit_code == 0
    fixed = command(f"{run}Fixed --known known.toml")
    assert (fixed.exit_code, "no longer occurs" in fixed.output) == (0, True)


@pytest.fixture
def hostile_reports(command):
    ops = [{"op": "decode", "tokens": {"0": [1, 2, 3]}}, {"op": "seq_rm", "seq": 0, "p0": 1, "p1": 2}, {"op": "clear"}]
    Path("case.json").write_text(json.dumps({"arch": "llama", "ops": ops}))
    assert command(f"replay case.json --target {ADAPTERS}:Raises --html r.html --junit r.xml").exit_code == 1


@pytest.mark.usefixtures("hostile_reports")
def test_an_engines_words_stay_text_in_junit():
    assert "<script>" in ElementTree.parse("r.xml").find(".//failure").get("message")


@pytest.mark.needs("chromium")
@pytest.mark.usefixtures("hostile_reports")
def test_the_page_shows_its_timeline_in_a_browser_and_runs_nothing(tmp_path):
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    flags = ["--headless", *quiet.split(), "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    page = subprocess.check_output(["chromium", *flags, (tmp_path / "r.html").as_uri()], text=True, timeout=120)
    assert "<title>kvcheck: faulty 1.0</title>" in page
    assert not re.search(r'<script|src=|href="[^#]', page)
    assert re.findall(r'<span class="cell (\w*)">(\d?)</span>', page)[:6] == [
        *(("new", str(pos)) for pos in range(3)),
        *(("held", "0"), ("", ""), ("held", "2")),
    ]


def test_make_writes_what_load_reads_and_run_fuzzes(command):
    assert command("make Gemma3 -o deep/x.gguf --set window=5 --seed 2").exit_code == 0
    assert kvengine.Model.load("deep/x.gguf").fingerprint == tiny_model("gemma3", seed=2, window=5).fingerprint
    done = command("run --model deep/x.gguf --examples 2 --verbose")
    assert (done.exit_code, bool(re.search(r"gemma3 +iswa .* passed", done.output))) == (0, True)
    assert "with a cache of q8_0" not in done.output  # it is not drawn for a file, so its bluntness is beside the point


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run lama", "Did you mean llama"),
        ("run llama --set window=4", "unknown hyperparameter 'window'"),
        ("run llama --set n_head=3", "must be a multiple of n_head_kv"),
        ("run llama --set n_embd", "takes NAME=VALUE"),
        ("run llama --set n_embd=16000000 --set n_ff=16000000", "500,000,000 at most"),
        ("run --backend gpu", "unknown backend"),
        ("run --target engine --lib /usr", "needs --target llama-server or llama.cpp"),
        ("run --lib a --lib b", "--lib is given twice"),
        ("run --lib a --baseline-lib ''", "--baseline-lib is empty"),
        ("run --known a --known b", "--known is given twice"),
        ("run --jobs many", "--jobs takes auto"),
        ("run 'zz*'", "no architecture of engine matches"),
        ("run --model .", "holds no model"),
        ("run --target server --baseline-lib /usr", "needs --target llama-server or llama.cpp"),
        ("run --baseline-python python", "which engine is not"),
        (f"run --target {ADAPTERS}:Fixed --baseline-python nowhere", "neither an interpreter nor an environment"),
        ("replay .", "holds no case"),
        (f"merge {SAMPLE}", "is not a report"),
        ("run --target llama.cpp --lib nowhere", "does not exist"),
        ("run --shard 3/2", "no shard 3 of 2"),
        ("run --length 5000", "from 1 to 1000"),
        ("run --known missing.toml", "missing.toml: No such file"),
        ("run --model missing.gguf", "no such file"),
        (f"run --out {SAMPLE}/x", "is a file"),
        ("run --json .", "is a folder"),
        ("run --json r --html ./r", "--json and --html are both"),
        (f"replay {SAMPLE} --json {SAMPLE}", "a report would replace"),
        ("run --junit /proc/r.xml", "cannot be written"),
        ("run --timeout inf", "at most 1,000,000 seconds"),
        ("replay missing.json", "missing.json: No such file"),
        ("make llama -o x.gguf --dtype f8", "unknown dtype"),
        ("graph", "name an architecture"),
        ("graph llama --layers 2-1", "rising ranges"),
        ("graph llama --layers 7", "not among this model's"),
        ("graph llama -o x.pdf", ".dot, .svg or .png"),
    ],
)
def test_bad_use_exits_2_and_names_the_cause(command, line, message, tmp_path):
    done = command(line)
    assert (done.exit_code, message in done.stderr) == (2, True), done.output
    assert not list(tmp_path.iterdir())


def test_lib_holds_for_one_command_only(command):
    before = dict(os.environ)
    assert command("list --lib nowhere").exit_code == 2
    assert dict(os.environ) == before


def test_make_says_where_llama_cpp_would_compute_otherwise(command):
    assert "=8192" in command("make llama4 -o x.gguf").output
    assert "llama.cpp" not in command("make llama -o x.gguf").output


def test_cuda_without_cupy_exits_2(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    done = command("run --backend cuda")
    assert (done.exit_code, "needs CuPy" in done.stderr) == (2, True)


def test_the_node_list_shows_splits_copies_and_reasons(command):
    lines = command("graph gemma3 --layers 0-1,5 --backend simulated --n-gpu-layers 1").output.splitlines()
    rows = [re.split(r" {2,}", line) for line in lines]
    assert rows[0] == ["split", "node", "op", "shape", "backend", "buffer", "why here"]
    assert {match[1] for line in lines if (match := re.search(r"blk\.(\d+)", line))} == {"0", "1", "5"}
    assert next(row for row in rows if row[0] == "1")[1:5] == [
        "blk.1.add-2@simulated",
        "copy",
        "tokens x 64",
        "simulated",
    ]
    assert ["0", "blk.0.store", "store (in place)", "64 x 2 x 16", "cpu", "swa", "writes blk.0.cache_k"] in rows


def test_the_graph_of_a_file_is_that_of_its_model(command):
    command("make granitehybrid -o x.gguf --dtype q8_0")
    assert command("graph --model x.gguf --layers 1").output == command("graph granitehybrid --layers 1").output


@pytest.mark.needs("graphviz")
def test_the_picture_has_a_cluster_for_each_split_and_draws_copies(command):
    assert command("graph llama --backend simulated --pin 'blk.1.ffn_up=cpu' -o x.svg").exit_code == 0
    texts = [text.text for text in ElementTree.parse("x.svg").iterfind(".//{*}text")]
    assert [text for text in texts if text.startswith("split")] == [
        "split 0: simulated",
        "split 1: cpu",
        "split 2: simulated",
    ]
    assert {"blk.1.ffn_up.weight@cpu", "legend", "view: not executed", "buffer: kv", "backend: cpu"} <= set(texts)


@pytest.mark.needs("graphviz")
def test_a_backends_name_stays_text_in_the_picture():
    from kvcheck.report.graph.dot import colour, plan_as_dot
    from kvengine.ext import simulated_backend

    name = 'a"; x -> y \\N &amp; <b>'
    plan = kvengine.Blueprint(tiny_model("llama"), backend=simulated_backend(name)).plan
    svg = subprocess.check_output(["dot", "-Tsvg"], input=plan_as_dot(plan, "llama"), text=True)
    assert f"split 0: {name}" in [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]
    assert len({colour(i, 0, 0.3) for i in range(100)}) == 100


def test_a_worker_starts_without_hypothesis():
    code = "import sys, kvcheck.workers.main; print('hypothesis' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_help_and_the_plugin_import_nothing_heavy():
    code = "import sys, kvcheck.cli, kvcheck.plugin; print({'numpy', 'hypothesis', 'kvengine'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
