"""Installs each release of the engines, and sees that their targets work there.

A target works on a release if plain cases on llama pass or show a catalogued fault, its controls are caught,
and it judges most drawn cases with no fault of its own. An old release has faults, so drawn cases that fail are
counted, and not held against it.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

import kvcheck
from kvcheck.findings.catalogue import catalogue_of
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.registry.choice import choose
from kvcheck.workers.pool import Pool
from tools.drawing import drawn_case

ROOT = Path(__file__).parents[1]
ARCHS = ("llama", "gemma3", "granitehybrid")


@dataclass(frozen=True)
class Engine:
    oldest: str
    targets: tuple[str, ...]


ENGINES = {
    "vllm": Engine("0.26.0", ("vllm",)),
    "transformers": Engine(
        "5.5.0",
        ("transformers", "transformers-batching", "transformers-generate"),
    ),
    "mlx-lm": Engine("0.31.1", ("mlx-lm", "mlx-lm-server", "mlx-lm-generate")),
    "llama-cpp": Engine("6191", ("llama.cpp", "llama-server")),
}


def output_of(*command):
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def published(engine):
    """From the oldest that must work."""
    if engine == "llama-cpp":
        found = json.loads(output_of("micromamba", "search", "--json", "--channel", "conda-forge", "llama.cpp"))
        versions = {each["version"] for each in found["result"]["pkgs"] if each["build"].startswith("cpu")}
    else:
        listed = output_of(sys.executable, "-m", "pip", "index", "versions", "--quiet", engine)
        versions = set(re.search("Available versions: (.*)", listed)[1].split(", "))
    oldest = ENGINES[engine].oldest
    return sorted((each for each in versions if Version(each) >= Version(oldest)), key=Version)


def troubles_of(pool, n_cases, tally):
    """Why the target does not work, if it does not."""
    target, level = pool.target, level_of(pool.target)
    controls = [*level.controls(target, level.survey(target, Recipe("llama")).blank)]
    for case in controls:
        plain = pool.run(sound := replace(case, control=None))
        if plain.failure and any(fault.explains(sound, plain, pool.run) for fault in catalogue_of(target)):
            continue
        if plain.failure or plain.unsupported:
            yield f"a plain case does not pass: {plain.unsupported or plain.failure.message}"
        elif not pool.run(case).failure:
            yield f"a control passes: {case.control}"
    for arch in ARCHS:
        outcomes = [pool.run(drawn_case(target, arch, 0, index)) for index in range(n_cases)]
        tally.update(
            "skipped" if each.unsupported else each.failure.kind if each.failure else "passed" for each in outcomes
        )
        reasons = Counter(each.unsupported for each in outcomes if each.unsupported)
        if arch == "llama" and 2 * reasons.total() > n_cases:
            yield f"most cases are skipped: {reasons.most_common(1)[0][0]}"


def check_here(engine, lib, n_cases):
    """In the release's own environment."""
    works = True
    for name in ENGINES[engine].targets:
        tally, version = Counter(), "?"
        try:
            with Pool(choose(name, lib=lib), isolate=lib is not None) as pool:
                version = pool.version
                troubles = [*troubles_of(pool, n_cases, tally)]
        except kvcheck.UsageError as error:
            troubles = [str(error)]
        counts = ", ".join(f"{count} {what}" for what, count in tally.most_common())
        print(
            f"{name} {version}: {'DOES NOT WORK' if troubles else 'works'}; drawn cases: {counts}",
            *troubles,
            sep="\n  ",
            flush=True,
        )
        works &= not troubles
    return works


def check(engine, version, n_cases):
    place = output_of(ROOT / "ci" / f"install-{engine}", version)
    python, lib = (sys.executable, ["--lib", place]) if engine == "llama-cpp" else (place, [])
    command = [python, "-m", "tools.releases", engine, "--here", "--cases", str(n_cases), *lib]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="tools/run releases", description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="ENGINE[==VERSION]", default=[*ENGINES], help=", ".join(ENGINES))
    parser.add_argument("--oldest", action="store_true", help="only the oldest of each that must work")
    parser.add_argument("--cases", type=int, default=12, help="drawn for each of three architectures")
    parser.add_argument("--here", action="store_true", help="install nothing, and check the release that is here")
    parser.add_argument("--lib", help="with --here, a llama.cpp build")
    arguments, results = parser.parse_args(), []
    for engine, _, version in (each.partition("==") for each in arguments.engines):
        if engine not in ENGINES:
            parser.error(f"{engine} is none of {', '.join(ENGINES)}")
        if arguments.here:
            results.append(check_here(engine, arguments.lib, arguments.cases))
            continue
        versions = [version] if version else [ENGINES[engine].oldest] if arguments.oldest else published(engine)
        results += [check(engine, each, arguments.cases) for each in versions]
    if not arguments.here:
        print(f"{sum(results)} of {len(results)} releases work")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
