"""Checked operations a second, beside the first release, on the same cases."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

RELEASE = "270b677"
ROOT = Path(__file__).parents[2]

DRAW = """
import json, hypothesis, kvcheck
for arch in ("llama", "gemma3", "mamba2", "granitehybrid"):
    @hypothesis.settings(max_examples=50, derandomize=True, deadline=None, database=None)
    @hypothesis.given(kvcheck.case_strategy(kvcheck.EngineTarget(), arch))
    def show(case):
        print(json.dumps(kvcheck.format_case(case)))
    show()
"""
RUN = """
import json, sys, time
from kvcheck import EngineTarget, parse_case, run_case
for line in sys.stdin:
    start = time.process_time()
    outcome = run_case(EngineTarget(), parse_case(json.loads(line)))
    assert not outcome.failure
    print(outcome.tally.n_ops, time.process_time() - start, flush=True)
"""


def python(program, tree):
    path = os.pathsep.join(str(tree / package) for package in ("engine", "testkit"))
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", "-c", program], env=environment, text=True, **pipes)


def test_checking_is_twice_as_fast_as_in_the_release(benchmark, tmp_path):
    subprocess.run(["git", "archive", "--output", tmp_path / "release.tar", RELEASE], cwd=ROOT, check=True)
    subprocess.run(["tar", "-xf", "release.tar"], cwd=tmp_path, check=True)
    cases = python(DRAW, tmp_path).communicate()[0].splitlines()

    def ask(process, case):
        print(case, file=process.stdin, flush=True)
        return [json.loads(number) for number in process.stdout.readline().split()]

    def measure():
        with ExitStack() as stack:
            both = [stack.enter_context(python(RUN, tree)) for tree in (tmp_path, ROOT)]
            turns = [[ask(process, case) for process in both] for case in cases]  # by turns: the machine drifts
        return [sum(n for n, _ in side) / sum(seconds for _, seconds in side) for side in zip(*turns, strict=True)]

    then, now = benchmark.pedantic(measure, rounds=1)
    benchmark.extra_info.update(release=round(then), now=round(now), ratio=round(now / then, 2))
    print(benchmark.extra_info)
    assert now >= 2 * then
