"""Whether a run against a baseline is green on an unchanged llama.cpp, and red on a changed one. Exits 1 if not."""

import argparse
import subprocess
import sys
import tempfile
import time

import kvcheck
from tools.faults.on_top import SUBTLE

ARCHS = ("llama", "gemma3", "mamba2", "granitehybrid")


def is_green_against_itself(seed, options):
    build = str(kvcheck.load_target("llama.cpp").build.library)
    with tempfile.TemporaryDirectory() as out:
        line = ["run", "--lib", build, "--baseline-lib", build, "--seed", str(seed), "--out", out, *options]
        done = subprocess.run([sys.executable, "-m", "kvcheck", *line], text=True, capture_output=True, check=False)
    [verdict] = [line for line in done.stdout.splitlines() if " new, " in line] or [done.stderr]
    is_green = verdict.startswith("passed: 0 new, 0 fixed")
    print(f"seed {seed}: {verdict if is_green else done.stdout + done.stderr}", flush=True)
    return is_green


def is_reported(fault, seed, archs=ARCHS):
    start, planted = time.monotonic(), f"tools.faults.on_top:llama.cpp+{fault}"
    results = (kvcheck.find_faults(planted, arch, baseline="llama.cpp", seed=seed, max_findings=1) for arch in archs)
    found = next((result.findings[0] for result in results if result.findings), None)
    how = f"{found.failure.kind} in {found.case.arch}, in {len(found.case.ops)} steps" if found else "nothing is new"
    print(f"{fault}: {how}, after {time.monotonic() - start:.0f} s", flush=True)
    return found is not None


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-baseline", description=__doc__, allow_abbrev=False)
    parser.add_argument("job", choices=("itself", "planted"), help="`itself` passes other options to `kvcheck run`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, options = parser.parse_known_args()
    if arguments.job == "itself":
        trials = [is_green_against_itself(seed, options) for seed in arguments.seeds]
    else:
        assert not is_reported("nothing", 0, ARCHS[:1]), "the wrapper itself changes something"
        trials = [is_reported(fault, seed) for seed in arguments.seeds for fault in SUBTLE]
    print(f"{sum(trials)} of {len(trials)}")
    return not all(trials)


if __name__ == "__main__":
    sys.exit(main())
