"""Each clause of the contract is a named check in a file of its own, and says how often it judged."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kvcheck

CLAUSE = """
from kvcheck import Kind
from kvcheck.checks.check import Check, Failed

TOO_LONG = Kind("too long", expected="No answer has more than two tokens.")


class Brevity(Check):
    name = "brevity"

    def on_reply(self, reply):
        self.count()
        if len(reply.answer.completions[0]) > 2:
            raise Failed(TOO_LONG, "the answer is long", request=reply.answer.query.id)
"""


def checks_of(command, line):
    command(f"{line} --in-process --json r.json")
    return json.loads(Path("r.json").read_text(encoding="utf-8"))


def test_the_report_counts_what_each_check_judged_and_why_it_could_not(command):
    report = checks_of(command, "run llama mamba2 --examples 4")
    checks = report["checks"]
    assert list(checks) == ["bounds", "logits", "refusals", "returns", "routes", "shape"]
    assert checks["returns"]["judged"] == sum(row["n_ops"] for row in report["results"])
    assert checks["logits"]["judged"] == sum(row["checks"]["logits"]["judged"] for row in report["results"]) > 100
    assert checks["refusals"]["why"] == {"the target may accept or refuse": checks["refusals"]["unjudged"]}


def test_the_same_checks_judge_a_server(command):
    report = checks_of(command, "run llama --target server --examples 2")
    assert list(report["checks"]) == ["hits", "logits", "refusals", "returns", "reuse", "shape"]
    assert report["checks"]["returns"]["judged"] == report["results"][0]["reached"]["requests"]


def test_merged_shards_have_the_counts_of_the_whole_run(command):
    whole = checks_of(command, "run llama --examples 4")
    for i in (1, 2):
        command(f"run llama --examples 4 --in-process --shard {i}/2 --json {i}.json")
    command("merge 1.json 2.json --json merged.json")
    [row], [wanted] = json.loads(Path("merged.json").read_text(encoding="utf-8"))["results"], whole["results"]
    assert row | {"seconds": 0} == wanted | {"seconds": 0}


def test_a_new_clause_is_one_file(tmp_path):
    package = shutil.copytree(Path(kvcheck.__file__).parent, tmp_path / "kvcheck")
    (package / "checks/brevity.py").write_text(CLAUSE, encoding="utf-8")

    def command(line):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        words = [sys.executable, "-m", "kvcheck", *line.split()]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, check=False).returncode

    run = "run llama --target server --examples 1 --length 4 --jobs 1"
    assert command(f"{run} --write-known known.toml --json r.json") == 1
    assert command("merge r.json --json merged.json") == 1
    report = json.loads((tmp_path / "merged.json").read_text(encoding="utf-8"))
    assert (report["findings"][0]["kind"], report["checks"]["brevity"]["judged"] > 0) == ("too long", True)
    assert "No answer has more than two tokens." in (tmp_path / report["findings"][0]["issue"]).read_text("utf-8")
    assert command(f"{run} --known known.toml") != 1
