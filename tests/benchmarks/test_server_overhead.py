"""What checking costs: a run against llama-server, over the server's own share of it. The target is at most 2."""

import os

import pytest

import kvcheck
from tools.drawing import drawn_case
from tools.faults.planting import ONE_OF_EACH_KIND


@pytest.mark.needs("llama.cpp")
def test_a_checked_run_takes_at_most_twice_the_servers_time(benchmark):
    def run():
        for arch in ONE_OF_EACH_KIND:
            for index in range(target.examples):
                kvcheck.run_case(target, drawn_case(target, arch, 0, index))

    target, before = kvcheck.load_target("llama-server"), os.times()
    benchmark.pedantic(run, rounds=1)
    user, system, *servers, _ = (end - start for start, end in zip(before, os.times(), strict=True))
    ratio = benchmark.extra_info["ratio"] = 1 + (user + system) / sum(servers)
    print(f"CPU time: {user + system:.1f} s in kvcheck, {sum(servers):.1f} s in the servers, ratio {ratio:.2f}")
    assert ratio <= 2
