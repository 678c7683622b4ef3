"""Whether a run against a baseline is green on an unchanged llama.cpp, and red on a changed one. Exits 1 if not."""

import argparse
import sys
import time

import kvcheck
from tests.faults.on_top import SUBTLE

ARCHS = ("llama", "gemma3", "mamba2", "granitehybrid")


def is_green_against_itself(target, seed):
    results = [kvcheck.find_faults(target, arch, baseline=target, seed=seed) for arch in ARCHS]
    verdicts = {str(result.verdict) for result in results}
    n_old, n_fixed = sum(len(result.old) for result in results), sum(len(result.fixed) for result in results)
    print(f"seed {seed}: {', '.join(verdicts)}; {n_old} old, {n_fixed} fixed", flush=True)
    return verdicts == {"passed"} and not n_fixed


def is_reported(fault, seed):
    start, planted = time.monotonic(), f"tests.faults.on_top:llama.cpp+{fault}"
    results = (kvcheck.find_faults(planted, arch, baseline="llama.cpp", seed=seed, max_findings=1) for arch in ARCHS)
    found = next((result.findings[0] for result in results if result.findings), None)
    how = f"{found.failure.kind} in {found.case.arch}, in {len(found.case.ops)} steps" if found else "ESCAPES"
    print(f"{fault}: {how}, after {time.monotonic() - start:.0f} s", flush=True)
    return found is not None


def main():
    parser = argparse.ArgumentParser(prog="ci/score-baseline", description=__doc__)
    parser.add_argument("job", choices=("itself", "planted"))
    parser.add_argument("--target", default="llama.cpp", help="for `itself`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    if arguments.job == "itself":
        trials = [is_green_against_itself(arguments.target, seed) for seed in arguments.seeds]
    else:
        trials = [is_reported(fault, seed) for seed in arguments.seeds for fault in SUBTLE]
    print(f"{sum(trials)} of {len(trials)}")
    return not all(trials)


if __name__ == "__main__":
    sys.exit(main())
