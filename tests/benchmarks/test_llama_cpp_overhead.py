"""What checking costs: a run against llama.cpp, over the same cases in llama.cpp alone."""

import contextlib
import functools
import os
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck.oracle.contract import judge
from kvcheck.protocols.driver import Driver
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from tools.drawing import drawn_case

N_CASES = 60
ARCHS = ("llama", "gemma3", "mamba2", "granitehybrid")

pytestmark = [
    pytest.mark.needs("llama.cpp"),
    pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="the workers' CPU time is read from /proc"),
]


def cpu_seconds(pid):
    """Of a process and its living descendants."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def checked(runner, arch, chosen):
    """Drawing, the worker, writing and loading models, the oracle and judging."""
    start = cpu_seconds(os.getpid())
    cases = [drawn_case(runner.target, arch, 0, index) for index in sorted(chosen)]
    return [(case, runner.run(case)) for case in cases], cpu_seconds(os.getpid()) - start


def alone(target, case, outcome):
    """Making the context and sending the same operations through the binding. The model is loaded already."""
    model = case.build_model()
    history, steps = kvcheck.History.empty(model, case.context), []
    for step in outcome.sent:
        steps.append((history, step.op))
        history = judge(history, step.op).after if step.status is kvcheck.Status.ACCEPTED else history
    capabilities, open_with = target.capabilities(model, case.context), functools.partial(target.open, model)
    open_with(case.context).close()
    start = time.thread_time()
    with contextlib.closing(Driver(open_with(case.context), capabilities, open_with)) as driver:
        for history, op in steps:
            with contextlib.suppress(kvcheck.Refused):
                driver.send(history, op)
    return time.thread_time() - start


def test_a_checked_run_takes_at_most_twice_as_long_and_no_architecture_thrice(benchmark):
    times = {}

    def measure():
        for arch in ARCHS:
            # A case that crashes cannot run alone. This pass also starts the worker.
            results, _ = checked(runner, arch, range(N_CASES))
            passing = {i for i, (_, outcome) in enumerate(results) if not (outcome.failure or outcome.unsupported)}
            results, seconds = checked(runner, arch, passing)
            times[arch] = seconds, sum(alone(runner.target, *result) for result in results)

    with Pool(choose("llama.cpp")) as runner:
        benchmark.pedantic(measure, rounds=1)
    times["all"] = tuple(map(sum, zip(*times.values(), strict=True)))
    for name, (with_checks, without) in times.items():
        benchmark.extra_info[name] = round(with_checks / without, 1)
        print(f"{name}: {with_checks:.2f} s checked, {without:.2f} s alone, ratio {with_checks / without:.1f}")
    assert benchmark.extra_info["all"] <= 2
    assert max(benchmark.extra_info.values()) <= 3
