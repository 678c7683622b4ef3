"""The proof of the serving level: planted faults are caught, and the sound server raises no alarm."""

import argparse
import importlib.util
import itertools
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import kvcheck
from kvcheck.cases.outcome import Tally
from kvcheck.targets import server
from kvengine.ext import architectures
from tools.drawing import drawn_case
from tools.faults.planting import ONE_OF_EACH_KIND, edited, read_faults

FAULTS = read_faults("serving.toml")
SOURCE = Path(server.__file__).parent


def planted(fault):
    """The target of a copy of the server that has this fault."""
    package = "planted_" + fault.name.replace("-", "_")
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(SOURCE, Path(scratch, package), ignore=lambda *_: ["__pycache__"])
        (folder / fault.file).write_text(edited((folder / fault.file).read_text(encoding="utf-8"), fault), "utf-8")
        sys.modules[package] = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location(package, folder / "__init__.py")
        )
        return importlib.import_module(f"{package}.target").ServerTarget()


def failing_arch(target, archs, seed):
    """An architecture on which one of a default run's cases fails."""
    for arch, index in itertools.product(archs, range(target.examples)):
        if kvcheck.run_case(target, drawn_case(target, arch, seed, index)).failure:
            return arch
    return next(
        (arch for arch in archs if kvcheck.find_faults(target, arch, quick=True, max_findings=1).findings), None
    )


def shrunk(target, arch, seed, **settings):
    return kvcheck.find_faults(target, arch, seed=seed, max_findings=1, **settings).findings[0]


def count_requests(case):
    return sum(op.name == "request" for op in case.ops)


def score(names, seeds):
    line, n_weak = "{:<50}{:>7}{:>8}  {}".format, 0
    print(line("fault", "caught", "shrunk", "on the first seed"))
    for name in names or FAULTS:
        target, archs, caught, cells = planted(FAULTS[name]), ONE_OF_EACH_KIND, 0, ("-", "")
        for seed in range(seeds):
            if arch := failing_arch(target, archs, seed):
                archs = dict.fromkeys((arch, *archs))  # trying it first saves time, and changes no result
                if (caught := caught + 1) == 1:
                    finding = shrunk(target, arch, seed)
                    cells = count_requests(finding.case), finding.failure.explanation or finding.failure.kind
        n_weak += caught < 0.95 * seeds
        print(line(f"{FAULTS[name].kind.partition(':')[0]} {name}", f"{caught}/{seeds}", *cells), flush=True)
    return bool(n_weak)


def soak(requests, seed):
    target, counts, tallies, n_failures = kvcheck.load_target("server"), Counter(), {}, 0
    turns = itertools.count()
    while counts["requests"] < requests:
        turn = next(turns)
        for arch, index in itertools.product((each.name for each in architectures()), range(10 * turn, 10 * turn + 10)):
            outcome = kvcheck.run_case(target, case := drawn_case(target, arch, seed, index))
            counts.update(outcome.counts)
            tallies[arch] = tallies.get(arch, Tally()) + outcome.tally
            if outcome.failure:
                n_failures += 1
                print(outcome.failure.message, kvcheck.format_case(case), sep="\n")
        ratio, arch = max((tally.ratio, arch) for arch, tally in tallies.items())
        seen = ", ".join(f"{count:,} {event}" for event, count in counts.items())
        print(f"{seen}; {n_failures} failures; tolerance / worst error: {1 / ratio:.2f} ({arch})", flush=True)
    return bool(n_failures)


def main():
    parser = argparse.ArgumentParser(prog="tools/run prove-serving", description=__doc__)
    commands = parser.add_subparsers(required=True)
    scoring = commands.add_parser("score", help="exits 1 unless a default run catches each fault on 19 seeds in 20")
    scoring.add_argument("names", nargs="*", choices=[[], *FAULTS], metavar="FAULT")
    scoring.add_argument("--seeds", type=int, default=20)
    scoring.set_defaults(command=score)
    soaking = commands.add_parser("soak", help="exits 1 on any finding, in any architecture")
    soaking.add_argument("--requests", type=int, default=100_000)
    soaking.add_argument("--seed", type=int, default=0)
    soaking.set_defaults(command=soak)
    arguments = vars(parser.parse_args())
    return arguments.pop("command")(**arguments)


if __name__ == "__main__":
    sys.exit(main())
