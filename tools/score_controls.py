"""What the controls cost, and whether a sound target ever turns inconclusive. Exits 1 if one does."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import kvcheck
from kvcheck.ext import version_of
from kvcheck.report.scope import describe_doubt
from kvcheck.search.controls import Controls
from tools.faults.planting import ONE_OF_EACH_KIND

KNOWN = Path(__file__).parents[1] / "known"


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-controls", description=__doc__)
    parser.add_argument("target")
    parser.add_argument("archs", nargs="*", default=ONE_OF_EACH_KIND)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--examples", type=int, help="fewer than a default run's make the share too high")
    arguments = parser.parse_args()
    known = KNOWN / f"{arguments.target}-{version_of(kvcheck.load_target(arguments.target))}.toml"
    options = {"examples": arguments.examples, "known": known if known.exists() else None}
    usual, spent, verdicts, start = Controls.try_beside, [], Counter(), time.perf_counter()

    def timed(controls, case):
        before = time.perf_counter()
        usual(controls, case)
        spent.append(time.perf_counter() - before)

    with mock.patch.object(Controls, "try_beside", timed):
        for seed in range(arguments.seeds):
            for arch in arguments.archs:
                result = kvcheck.find_faults(arguments.target, arch, seed=seed, **options)
                verdicts[str(result.verdict)] += 1
                if result.verdict in ("inconclusive", "failed"):
                    why = describe_doubt(result) or result.findings[0].failure.message
                    print(f"seed {seed}, {arch}: {result.verdict}: {why}", flush=True)
    share = sum(spent) / (time.perf_counter() - start)
    print(f"{arguments.target}: {dict(verdicts)}; the controls took {share:.1%} of the time")
    return bool(verdicts["inconclusive"])


if __name__ == "__main__":
    sys.exit(main())
