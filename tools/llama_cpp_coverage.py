"""Fuzz one model of each of llama.cpp's memory classes, and print the share of each source's lines that ran."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kvcheck.report.columns import aligned

ARCHS = (
    "llama gemma3 gemma3n qwen3vl mamba2 qwen35 lfm2 inkling2 deepseek32 dots3note deepseek4 deepseek41 minimax-m3 "
    "qwen4exp glm5-next"
)
KNOWN = Path(__file__).parents[1] / "known" / "llama.cpp-newest.toml"


def fuzz(prefix, seconds, jobs):
    for counts in prefix.glob("objects/*.gcda"):
        counts.unlink()
    with tempfile.TemporaryDirectory() as out:
        options = {"--lib": prefix, "--known": KNOWN, "--time": seconds, "--jobs": jobs, "--out": out}
        arguments = [str(word) for pair in options.items() for word in pair]
        return subprocess.run([sys.executable, "-m", "kvcheck", "run", *ARCHS.split(), *arguments], check=False)


def lines_of(notes):
    """Whether each line of the source ran, and the function that it is in. Headers are left out."""
    report = subprocess.run(["gcov", "--stdout", "--json-format", notes], capture_output=True, check=True).stdout
    [source] = [each for each in json.loads(report)["files"] if Path(each["file"]).name == f"{notes.stem}.cpp"]
    names = {each["name"]: each["demangled_name"].partition("(")[0] for each in source["functions"]}
    ran = {line["line_number"] for line in source["lines"] if line["count"]}
    functions = {line["line_number"]: names.get(line.get("function_name")) for line in source["lines"]}
    return [(number in ran, function) for number, function in functions.items()]


def row(name, lines):
    n_run = sum(ran for ran, _ in lines)
    return name, str(len(lines)), str(n_run), f"{n_run / len(lines):.1%}"


def main():
    parser = argparse.ArgumentParser(prog="tools/run llama-cpp-coverage", description=__doc__)
    parser.add_argument("--time", type=float, default=300, help="seconds; 0 prints the counts that there are")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--missed", action="store_true", help="also list the functions with lines that did not run")
    arguments = parser.parse_args()
    prefix = Path(subprocess.check_output([Path(__file__).with_name("build-counting-llama-cpp")], text=True).strip())
    status = fuzz(prefix, arguments.time, arguments.jobs).returncode if arguments.time else 0
    sources = {notes.stem: lines_of(notes) for notes in sorted(prefix.glob("objects/*.gcno"))}
    every = [line for lines in sources.values() for line in lines]
    print(aligned([("source", "lines", "run", "share"), *map(row, sources, sources.values()), row("all", every)]))
    if arguments.missed:
        missed = Counter(function for ran, function in every if not ran)
        print(aligned([(str(n), str(function)) for function, n in missed.most_common()]))
    return status


if __name__ == "__main__":
    sys.exit(main())
