"""Plants each fault that needs size, and counts the seeds on which a default run's cases catch it. Nothing is shrunk.

A case counts only if it passes on the sound engine. Exits 1 if a fault is caught on fewer than 9 seeds in 10.
"""

import argparse
import functools
import sys
from collections import Counter

import kvcheck
from tools.drawing import drawn_case
from tools.faults.planting import hunt, read_faults


@functools.cache
def is_sound(arch, seed, index):
    target = kvcheck.EngineTarget()
    return not kvcheck.run_case(target, drawn_case(target, arch, seed, index)).failure


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-sizes", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these faults")
    parser.add_argument("--file", default="sizes.toml", help="in tools/faults (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=20)
    parser.set_defaults(method="far_first")
    add_method = functools.partial(parser.add_argument, action="store_const", dest="method")
    add_method("--far-only", const="far_only", help="give up on a seed after its far cases")
    add_method("--dear", const="dear_first", help="the far cases of a run of 200")
    arguments = parser.parse_args()
    faults, n_weak = read_faults(arguments.file), 0
    if unknown := set(arguments.names) - set(faults):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    jobs = [(arguments.method, seed) for seed in range(arguments.seeds)]
    for name in arguments.names or faults:
        results = enumerate(hunt(faults[name], jobs))
        catches = [each for seed, each in results if each and is_sound(each["arch"], seed, each["index"])]
        ways = Counter("{kind} in {arch}'s case {index}".format(**each) for each in catches)
        n_weak += len(catches) < 0.9 * len(jobs)
        print(f"{name:<40}{len(catches):>3}/{len(jobs)}  {max(ways, key=ways.get, default='')}", flush=True)
    return bool(n_weak)


if __name__ == "__main__":
    sys.exit(main())
