"""What checking costs on top of the engine, and how it scales."""

import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from subprocess import DEVNULL

import pytest

import kvcheck
from kvcheck.generate.recipe import USUAL_LENGTH
from tools.drawing import drawn_case

ARCHS = ["llama", "gemma3", "mamba2", "granitehybrid"]


class Timed(kvcheck.EngineTarget):
    """Adds up the CPU time inside the engine: making contexts, and the operations."""

    seconds = 0.0

    def timed(self, call):
        def wrapper(*arguments, **keywords):
            start = time.thread_time()
            try:
                return call(*arguments, **keywords)
            finally:
                self.seconds += time.thread_time() - start

        return wrapper

    def open(self, model, options):
        session = self.timed(super().open)(model, options)
        for name in self.capabilities(model, options).ops:
            setattr(session, name, self.timed(getattr(session, name)))
        return session


def report(benchmark, **figures):
    benchmark.extra_info.update({name: round(value, 3) for name, value in figures.items()})
    print(benchmark.extra_info)


def test_a_checked_run_takes_at_most_three_times_the_engines_time(benchmark):
    target, start = Timed(), time.thread_time()
    benchmark.pedantic(lambda: [kvcheck.check(target, arch) for arch in ARCHS], rounds=1)
    seconds = time.thread_time() - start
    report(benchmark, ratio=seconds / target.seconds)
    assert seconds <= 3 * target.seconds


def test_time_and_memory_are_linear_in_the_length_of_a_case(benchmark):
    def cost(length, n_cases):
        target = kvcheck.EngineTarget()
        make = partial(drawn_case, target, "granitehybrid", 0, fixed={"n_ctx": 128}, length=length)
        start = time.thread_time()
        n_ops = sum(kvcheck.run_case(target, make(index)).tally.n_ops for index in range(n_cases))
        seconds, cases = time.thread_time() - start, list(map(make, range(10)))
        tracemalloc.start()
        for case in cases:
            kvcheck.run_case(target, case)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds / n_ops, peak

    usual, long = benchmark.pedantic(lambda: (cost(USUAL_LENGTH, 100), cost(10 * USUAL_LENGTH, 15)), rounds=1)
    report(benchmark, time_an_operation=long[0] / usual[0], peak_memory=long[1] / usual[1])
    assert long[0] <= 1.5 * usual[0]
    assert long[1] <= 10 * usual[1]


def wall_time(*arguments, repeats=1, **options):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True, **options)
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="it needs two cores")
def test_jobs_give_nine_tenths_of_what_separate_shards_do(benchmark):
    def run(*flags):
        return wall_time("kvcheck", "run", "--examples", "250", *flags)

    def measure():
        with ThreadPoolExecutor(2) as pool:  # two processes that share nothing: what the machine's two cores can give
            shard = partial(run, "--jobs", "1", "--shard")
            return run("--jobs", "1"), run("--jobs", "2"), max(pool.map(shard, ("1/2", "2/2")))

    one, two, apart = benchmark.pedantic(measure, rounds=1)
    report(benchmark, one_job=one, two_jobs=two, speed_up=one / two, speed_up_of_two_shards=one / apart)
    assert apart / two >= 0.9


@pytest.mark.skipif(sys.platform == "win32", reason="it asks ps")
def test_memory_is_flat_over_ten_minutes(benchmark):
    def resident_megabytes():
        samples = []
        command = [sys.executable, "-m", "kvcheck", "run", "--time", "600", "--in-process"]
        with subprocess.Popen(command, stdout=DEVNULL) as run:
            while run.poll() is None:
                samples.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(run.pid)])) / 1024)
                time.sleep(1)
        assert run.returncode == 0
        return samples

    samples = benchmark.pedantic(resident_megabytes, rounds=1)
    fifths = [statistics.median(samples[i * len(samples) // 5 : (i + 1) * len(samples) // 5]) for i in range(5)]
    report(benchmark, **{f"fifth_{i}": size for i, size in enumerate(fifths, 1)}, growth=fifths[-1] / fifths[1])
    assert fifths[-1] <= 1.1 * fifths[1]  # the first fifth fills the caches of models


def test_start_up(benchmark, tmp_path):
    (tmp_path / "test_nothing.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")

    def measure():
        def pytest_time(*flags):
            return wall_time("pytest", *flags, cwd=tmp_path)

        added = [pytest_time() - pytest_time("-p", "no:kvcheck") for _ in range(15)]  # by turns: the machine drifts
        return wall_time("kvcheck", "--help", repeats=10), statistics.median(added)

    help_seconds, plugin_seconds = benchmark.pedantic(measure, rounds=1)
    report(benchmark, help_seconds=help_seconds, plugin_seconds=plugin_seconds)
    assert help_seconds < 0.3
    assert plugin_seconds < 0.05
