"""Mutation testing of the engine's memory package. Exits 1 if a mutant survives that is not listed as harmless."""

import argparse
import random
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.faults.mutants import PACKAGE, Mutant, mutants
from tools.faults.planting import HERE, ONE_OF_EACH_KIND, copy_sources, environment, run_hunter

ARCHS = [*ONE_OF_EACH_KIND, "bloom", "gpt-oss", "llama4", "gemma2"]
TESTS = [
    *(f"engine/test_{name}.py" for name in ("eviction", "memory_specs", "allocation", "decoding", "saved_state")),
    *("engine/test_memory.py", "test_promises.py"),
]
PATIENCE = 120
SURVIVED = "noticed by nothing"


def read_harmless():
    """Why each changes no result, by file and change."""
    files = tomllib.loads((HERE / "harmless_mutants.toml").read_text(encoding="utf-8"))
    return {(file, change): reason for file, changes in files.items() for change, reason in changes.items()}


def fate(mutant):
    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(folder := Path(scratch))
        (folder / "kvengine/_memory" / mutant.file).write_text(mutant.source, encoding="utf-8")
        try:
            if run_hunter(folder, "engine", ARCHS, [("glance", 0)], timeout=PATIENCE)[0] is not None:
                return "noticed by the fuzzer"
            return "noticed by the tests" if tests_fail(folder) else SURVIVED
        except AssertionError:
            return "does not import"
        except subprocess.TimeoutExpired:
            return "hangs"


def tests_fail(folder):
    tests = [str(HERE.parents[1] / "tests" / name) for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "-k", "not simulated", *tests]
    done = subprocess.run(command, env=environment(folder), capture_output=True, check=False, timeout=PATIENCE)
    return done.returncode != 0


def main():
    parser = argparse.ArgumentParser(prog="tools/run mutate", description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], metavar="FILE:LINE", help="mutants whose place starts so")
    parser.add_argument("--sample", type=int, metavar="N", help="a random N of them, the same each time")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if (alarm := fate(Mutant("kv.py", 0, "", (PACKAGE / "kv.py").read_text(encoding="utf-8")))) != SURVIVED:
        sys.exit(f"no mutant can be judged, since the unchanged engine fails: {alarm}")
    chosen = [mutant for mutant in mutants() if str(mutant).startswith(tuple(arguments.only))]
    random.Random(0).shuffle(chosen)
    chosen, fates, harmless = chosen[: arguments.sample], Counter(), read_harmless()
    print(f"{len(chosen)} mutants", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for mutant, found in zip(chosen, pool.map(fate, chosen), strict=True):
            label = "harmless" if found == SURVIVED and (mutant.file, mutant.change) in harmless else found
            fates[label] += 1
            if label != "noticed by the fuzzer":
                print(f"[{fates.total()}] {label}: {mutant}", flush=True)
    print(", ".join(f"{label}: {count}" for label, count in fates.most_common()))
    return SURVIVED in fates


if __name__ == "__main__":
    sys.exit(main())
