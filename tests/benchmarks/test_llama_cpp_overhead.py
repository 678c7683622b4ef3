"""What checking costs: the short cases on llama.cpp, over the same cases in llama.cpp alone."""

import contextlib
import dataclasses
import functools
import os
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import MEMORY
from kvcheck.oracle.contract import judge
from kvcheck.protocols.driver import Driver
from kvcheck.registry.choice import choose
from kvcheck.workers.messages import LayOutAndRun
from kvcheck.workers.pool import Pool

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


def checked(runner, tours):
    """Laying them out, the worker, writing and loading models, the oracle and judging."""
    start = cpu_seconds(os.getpid())
    results = [*runner.run_all(map(LayOutAndRun, tours))]
    return results, cpu_seconds(os.getpid()) - start


def without_failures(runner, arch):
    """The tours of --quick, less the legs that fail: one that crashes cannot run alone."""
    target = runner.target
    for whole in MEMORY.tours(target, MEMORY.survey(target, Recipe(arch)).blank, {}):
        tour = whole
        while (layout := MEMORY.lay_out(target, tour)).ends and (outcome := runner.run(layout.case)).failure:
            failing = next((leg for leg, end in layout.ends if end >= len(outcome.steps)), layout.ends[-1][0])
            tour = dataclasses.replace(tour, legs=tuple(leg for leg in tour.legs if leg != failing))
        if layout.ends and not outcome.unsupported:
            yield tour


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


def test_the_short_cases_take_at_most_thrice_the_librarys_own_time(benchmark):
    times = {}

    def measure():
        for arch in ARCHS:
            results, seconds = checked(runner, [*without_failures(runner, arch)])
            times[arch] = seconds, sum(alone(runner.target, layout.case, outcome) for layout, outcome in results)

    with Pool(choose("llama.cpp")) as runner:
        benchmark.pedantic(measure, rounds=1)
    times["all"] = tuple(map(sum, zip(*times.values(), strict=True)))
    for name, (with_checks, without) in times.items():
        benchmark.extra_info[name] = round(with_checks / without, 1)
        print(f"{name}: {with_checks:.2f} s checked, {without:.2f} s alone, ratio {with_checks / without:.1f}")
    assert benchmark.extra_info["all"] <= 3
