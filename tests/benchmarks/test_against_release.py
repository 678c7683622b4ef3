"""The time and memory of a run, beside those of the last release's default run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "ba1ab1a"
ROOT = Path(__file__).parents[2]
ROUNDS = 2
MEASURE = """
import ctypes, json, os, resource, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: the workers that a run kills are counted too
start = time.monotonic()
status = subprocess.call([sys.executable, "-P", "-m", "kvcheck", "run", *sys.argv[1:]], stdout=subprocess.DEVNULL)
clock = time.monotonic() - start
try:
    while os.wait():
        pass
except ChildProcessError:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps({"status": status, "clock": clock, "cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss}))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts the CPU time of orphans, as only Linux can")


@pytest.fixture
def measure(tmp_path):
    subprocess.run(["git", "archive", "--output", tmp_path / "release.tar", RELEASE], cwd=ROOT, check=True)
    subprocess.run(["tar", "-xf", "release.tar"], cwd=tmp_path, check=True)

    def measure(*arguments, release=False):
        path = os.pathsep.join(str((tmp_path if release else ROOT) / package) for package in ("engine", "testkit"))
        command = [sys.executable, "-P", "-c", MEASURE, *map(str, arguments), "--jobs", "2"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}))

    return measure


def test_quick_takes_a_quarter_of_the_releases_time_and_a_default_run_no_more_than_all(benchmark, measure):
    def by_turns():  # since the machine drifts
        return [(measure(release=True), measure("--quick"), measure()) for _ in range(ROUNDS)]

    then, quick, now = zip(*benchmark.pedantic(by_turns, rounds=1), strict=True)

    def ratio(runs, what):
        return round(sum(run[what] for run in runs) / sum(run[what] for run in then), 2)

    figures = {"quick": ratio(quick, "cpu"), "default": ratio(now, "cpu"), "memory": ratio(now, "memory")}
    benchmark.extra_info.update(figures, release_seconds=round(then[0]["cpu"]))
    print(benchmark.extra_info)
    assert {run["status"] for run in (*then, *quick, *now)} == {0}
    noise = 1.1
    assert (figures["quick"] <= noise / 4, figures["default"] <= noise, figures["memory"] <= noise) == (True,) * 3


@pytest.mark.needs("llama.cpp", "newest-llama.cpp")
def test_the_default_gate_takes_at_most_six_of_the_releases_default_runs(benchmark, measure, newest_llama_cpp):
    def both():
        gate = measure("--lib", newest_llama_cpp, "--baseline-lib", os.environ["KVCHECK_LLAMA_CPP"])
        return measure(release=True), gate

    then, gate = benchmark.pedantic(both, rounds=1)
    benchmark.extra_info.update(seconds=round(gate["clock"]), ratio=round(gate["clock"] / then["clock"], 1))
    print(benchmark.extra_info)
    assert (gate["status"], gate["clock"] <= 6 * then["clock"]) == (1, True)
