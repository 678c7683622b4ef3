"""Draws cases for a server until it has had so many requests. Exits 1 if a hit is lost, stale or computed again."""

import argparse
import itertools
import sys
from collections import Counter

import kvcheck
from kvcheck.cases.outcome import Occasion
from kvcheck.checks.hits import LOST_HIT, REPEATED_WORK, STALE_HIT
from kvcheck.generate.far_traffic import TURNS
from tools.drawing import drawn_case


def main():
    parser = argparse.ArgumentParser(prog="tools/run soak-hits", description=__doc__)
    parser.add_argument("target")
    parser.add_argument("archs", nargs="*", default=["llama", "gemma3", "mamba2", "granitehybrid"])
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lib")
    arguments = parser.parse_args()
    target, counts = kvcheck.load_target(arguments.target, lib=arguments.lib), Counter()
    for index in (index for index in itertools.count() if index % 100 not in TURNS):  # far cases cost most
        for arch in arguments.archs:
            outcome = kvcheck.run_case(target, case := drawn_case(target, arch, arguments.seed, index))
            counts.update(outcome.counts, promised=outcome.checks[Occasion("hits")])
            if outcome.failure and outcome.failure.kind in (LOST_HIT, REPEATED_WORK, STALE_HIT):
                counts["alarms"] += 1
                print(outcome.failure.message, kvcheck.format_case(case), sep="\n")
        is_done = counts["requests"] >= arguments.requests
        if is_done or index % 25 == 0:
            names = ("requests", "hits", "promised", "evictions", "preemptions", "restores", "alarms")
            print(", ".join(f"{counts[name]:,} {name}" for name in names), flush=True)
        if is_done:
            break
    return bool(counts["alarms"])


if __name__ == "__main__":
    sys.exit(main())
