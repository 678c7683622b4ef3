"""Faults planted in a copy of SGLang. Each must be caught by a default run that has the known file.

It is given that run's cases for the fault's architecture, and says how many CPU seconds of them it took.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kvcheck
from kvcheck.findings.known import covers, load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import SERVING
from tools.drawing import drawn_case
from tools.faults.planting import edited, environment, read_faults

KNOWN = Path(__file__).parents[1] / "known" / "sglang-1.0.1.toml"
FAULTS = read_faults("sglang.toml")


def cases_of_a_run(target, arch, seed):
    survey = SERVING.survey(target, Recipe(arch))
    for number, tour in enumerate(SERVING.tours(target, survey.blank, {})):
        if not (survey.is_slow and tour.has_pairs):
            yield f"short {number}", SERVING.lay_out(target, tour).case
    for index in range(target.examples):
        yield f"drawn {index}", drawn_case(target, arch, seed, index)


def hunt(arch, seed, folder):
    """In the copy. It saves the first case whose failure no known entry excuses."""
    target, known = kvcheck.load_target("sglang"), load_known(KNOWN)
    target.before_fork()
    start = sum(os.times()[:4])
    for name, case in cases_of_a_run(target, arch, seed):
        outcome = kvcheck.run_case(target, case)
        seconds = sum(os.times()[:4]) - start
        if outcome.failure and not any(covers(e.archs, arch) and e.pattern.fits(case, outcome) for e in known):
            kvcheck.save_case(case, folder / "case.json")
            print(f"{name:<10}{seconds:3.0f} s  {outcome.failure.message[:90]}")
            return


def prove(fault, seed):
    """What caught it, in a case that SGLang passes without it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, real = Path(scratch), Path(importlib.util.find_spec("sglang").origin).parent
        shutil.copytree(real, folder / "sglang", copy_function=os.symlink)
        source = (path := folder / "sglang" / "srt" / fault.file).read_text(encoding="utf-8")
        path.unlink()
        path.write_text(edited(source, fault), encoding="utf-8")
        call = f"from tools.prove_sglang import Path, hunt; hunt({fault.kind!r}, {seed}, Path({scratch!r}))"
        words = subprocess.check_output([sys.executable, "-c", call], env=environment(folder), text=True).strip()
        if words and not kvcheck.run_case("sglang", kvcheck.load_case(folder / "case.json")).failure:
            return words
    return None


def main():
    parser = argparse.ArgumentParser(prog="tools/run prove-sglang", description=__doc__)
    parser.add_argument("names", nargs="*", choices=[[], *FAULTS], metavar="FAULT")
    parser.add_argument("--seed", type=int, default=0)
    arguments, n_missed = parser.parse_args(), 0
    if importlib.util.find_spec("sglang") is None:  # it has an environment of its own
        python = subprocess.check_output(["ci/install-sglang"], text=True).strip()
        return subprocess.run([python, "-m", "tools.prove_sglang", *sys.argv[1:]], check=False).returncode
    for name in arguments.names or FAULTS:
        words = prove(FAULTS[name], arguments.seed)
        n_missed += not words
        print(f"{name:<36}{FAULTS[name].kind:<15}{words or 'MISSED'}", flush=True)
    return bool(n_missed)


if __name__ == "__main__":
    sys.exit(main())
