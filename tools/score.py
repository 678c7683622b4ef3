"""Plants each fault, hunts it blind over several seeds, and prints how the harness did. Exits 1 if one escapes."""

import argparse
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from tools.faults.planting import hunt, read_faults

BASELINES = ("quick", "opaque", "self_replay", "prefill_then_decode", "faint_weights")


def median(values):
    return f"{statistics.median(values):g}" if values else "-"


def main():
    parser = argparse.ArgumentParser(prog="tools/run score", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these faults")
    parser.add_argument("--file", default="faults.toml", help="in tools/faults (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--shrink", type=int, default=3, metavar="N", help="shrink and explain on the first N seeds")
    parser.add_argument("--baselines", type=int, default=1, metavar="N", help="seeds for each of the other methods")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="print each shrunk case and its explanation")
    arguments = parser.parse_args()
    faults = read_faults(arguments.file)
    if unknown := set(arguments.names) - set(faults):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    faults = [faults[name] for name in arguments.names or faults]
    n = arguments.seeds
    jobs = [("shrink" if seed < arguments.shrink else "detect", seed) for seed in range(n)]
    jobs += [(method, seed) for method in BASELINES for seed in range(arguments.baselines)]

    line = "{:<44}{:>7}{:>12}{:>8}{:>11}{:>8}{:>8}{:>13}{:>9}{:>15}".format
    titles = (
        "caught",
        "operations",
        "shrunk",
        "explained",
        "quick",
        "opaque",
        "self-replay",
        "prefill",
        "faint weights",
    )
    print(line("fault", *titles))
    n_ops, lengths, explained, others, seeds_with_escapes = [], [], [], dict.fromkeys(BASELINES, 0), set()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for fault, results in zip(faults, pool.map(lambda fault: hunt(fault, jobs), faults), strict=True):
            caught = [result for result in results[:n] if result]
            shrunk = [result for result in caught if "length" in result]
            right = [
                bool(re.match(fault.cause or "$^", r["explanation"])) for r in shrunk if r["kind"] == "wrong logits"
            ]
            by_method = {
                m: sum(r is not None for (j, _), r in zip(jobs, results, strict=True) if j == m) for m in others
            }
            seeds_with_escapes |= {seed for seed, result in enumerate(results[:n]) if not result}
            n_ops += [result["n_ops"] for result in caught]
            lengths += [result["length"] for result in shrunk]
            explained += right
            others = {method: count + by_method[method] for method, count in others.items()}
            cells = (median([r["n_ops"] for r in caught]), median([r["length"] for r in shrunk]))
            baselines = (f"{count}/{arguments.baselines}" for count in by_method.values())
            print(line(fault.name, f"{len(caught)}/{n}", *cells, f"{sum(right)}/{len(right)}", *baselines), flush=True)
            for result in shrunk if arguments.verbose else ():
                print(f"{result['case']}{result['kind']}. {result['explanation']}\n")

    baselines = (f"{count}/{len(faults) * arguments.baselines}" for count in others.values())
    totals = (median(n_ops), median(lengths), f"{sum(explained)}/{len(explained)}")
    print(line("all (medians)", f" {len(n_ops)}/{len(faults) * n}", *totals, *baselines))
    print(f"every fault was caught on {n - len(seeds_with_escapes)} of {n} seeds")
    return bool(seeds_with_escapes) or others["opaque"] < len(faults) * arguments.baselines


if __name__ == "__main__":
    sys.exit(main())
