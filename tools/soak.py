"""Fuzzes the unmodified engine on every architecture, where any finding is a false alarm or a real fault."""

import argparse
import itertools
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import kvcheck
from kvcheck.cases.outcome import Tally
from kvengine.ext import architectures
from tools.drawing import drawn_case

CASES_A_TURN = 40


def turn(arch, seed, first):
    target, tallies, failures = kvcheck.EngineTarget(), {}, []
    for case in (drawn_case(target, arch, seed, index) for index in range(first, first + CASES_A_TURN)):
        outcome = kvcheck.run_case(target, case)
        tallies[case.context.cache_type] = tallies.get(case.context.cache_type, Tally()) + outcome.tally
        if outcome.failure:
            failures.append(f"{outcome.failure.message}\n{kvcheck.format_case(case)}")
    return arch, tallies, failures, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    parser = argparse.ArgumentParser(prog="tools/run soak", description=__doc__)
    parser.add_argument("archs", nargs="*", default=[architecture.name for architecture in architectures()])
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    totals, n_ops, n_failures, peak = {}, 0, 0, 0
    firsts = itertools.count(0, CASES_A_TURN)  # a case's place in the run decides whether it goes far, and which way
    with ProcessPoolExecutor(arguments.jobs) as pool:
        while n_ops < arguments.operations:
            seeds = itertools.count(arguments.seed * 1_000_000)
            turns = pool.map(turn, arguments.archs, seeds, itertools.repeat(next(firsts)))
            for arch, tallies, failures, peak_mb in turns:
                for cache_type, tally in tallies.items():
                    totals[cache_type, arch] = totals.get((cache_type, arch), Tally()) + tally
                    n_ops += tally.n_ops
                n_failures += len(failures)
                print(*failures, end="", flush=True)
                peak = max(peak, peak_mb)
            worst = {
                t: max((tally.ratio, arch) for (each, arch), tally in totals.items() if each == t) for t, _ in totals
            }
            margins = ", ".join(f"{t} {1 / ratio:.2f} ({arch})" for t, (ratio, arch) in sorted(worst.items()))
            print(
                f"{n_ops:,} operations, {n_failures} failures, peak {peak} MB; tolerance / worst error: {margins}",
                flush=True,
            )
    for (cache_type, arch), tally in sorted(totals.items()):
        print(f"{cache_type:<6}{arch:<16}{tally.n_ops:>9,}  {tally.error:.1e} / {tally.tolerance:.1e}")
    return bool(n_failures)


if __name__ == "__main__":
    sys.exit(main())
