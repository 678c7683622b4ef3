"""Hunts each catalogued fault of up to three steps without the catalogue. Exits 1 if one escapes."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from kvcheck import UsageError
from kvcheck.findings.catalogue import catalogue_of
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.protocols.declarations import declared
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from kvengine import EngineError
from tools.drawing import drawn_case


def short_cases(pool, arch):
    """With its outcome, each that fails, by itself."""
    target, level = pool.target, level_of(pool.target)
    for tour in level.tours(target, level.survey(target, Recipe(arch)).blank, {}):
        legs = tour.legs
        while legs and (layout := level.lay_out(target, replace(tour, legs=legs))).ends:
            outcome, legs = pool.run(layout.case), layout.rest
            if outcome.failure:
                yield layout.case, outcome
                i = min(sum(end < len(outcome.steps) for _, end in layout.ends), len(layout.ends) - 1)
                alone = level.lay_out(target, replace(tour, legs=(layout.ends[i][0],))).case
                yield alone, pool.run(alone)
                legs = (*(leg for leg, _ in layout.ends[i + 1 :]), *legs)


def drawn_cases(pool, arch, seed):
    for index in range(declared(pool.target).examples):
        yield (case := drawn_case(pool.target, arch, seed, index)), pool.run(case)


def found_in(pool, faults, cases):
    found = set()
    for case, outcome in cases if faults else ():
        found |= {each for each in faults if each not in found and each.explains(case, outcome, pool.run)}
        if len(found) == len(faults):
            break
    return found


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-catalogue", description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--lib", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="for those that the short cases miss")
    arguments = parser.parse_args()
    n_short = n_always = 0
    with Pool(choose(arguments.target, lib=arguments.lib), isolate=True) as pool:
        small = [each for each in catalogue_of(pool.target) if sum(op.name != "wait" for op in each.case.ops) <= 3]
        faults = [each for each in small if not each.case.strict and not each.case.self_replay and is_there(pool, each)]
        for arch in dict.fromkeys(fault.case.arch for fault in faults):
            own = [fault for fault in faults if fault.case.arch == arch]
            short = found_in(pool, own, short_cases(pool, arch))
            missed = [fault for fault in own if fault not in short]
            n_short += len(own) - len(missed)
            by_seed = [found_in(pool, missed, drawn_cases(pool, arch, seed)) for seed in range(arguments.seeds)]
            for fault in missed:
                n_seeds = sum(fault in found for found in by_seed)
                n_always += n_seeds == arguments.seeds > 0
                print(
                    f"{fault.citation.name}: no short case; drawn on {n_seeds} of {arguments.seeds} seeds", flush=True
                )
    print(f"of {len(faults)}, the short cases find {n_short}, and the drawn ones {n_always} more on every seed")
    return n_short + n_always < len(faults)


def is_there(pool, fault):
    try:
        return fault.explains(fault.case, pool.run(fault.case), pool.run) is not None
    except (UsageError, EngineError):  # this build lacks the architecture
        return False


if __name__ == "__main__":
    sys.exit(main())
