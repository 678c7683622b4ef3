"""Whether mutating the cases that reached something new finds faults sooner than drawing every case afresh."""

import argparse
import dataclasses
import statistics
from concurrent.futures import ThreadPoolExecutor

import kvcheck
from kvcheck.generate.memory_cases import MoveList
from kvcheck.oracle.contract import Duty, judge
from kvcheck.running.states import reached
from tools.faults.planting import hunt, read_faults


class Corpus:
    """The beginnings of cases, each up to an operation that was the first of its kind in that state of the memory."""

    def __init__(self, target):
        self.target, self.kept = target, {}

    def learn(self, case):
        history, states = kvcheck.History.empty(case.build_model(), case.context), frozenset()
        for n, op in enumerate(case.ops, 1):
            if (verdict := judge(history, op)).duty is Duty.MUST_ACCEPT:
                pair = op.label() or op.name, states, case.context.kv_unified
                self.kept.setdefault(pair, (dataclasses.replace(case, ops=case.ops[:n]), verdict.after))
                history, states = verdict.after, frozenset(reached(history, op, verdict.after, ()))

    def mutant(self, choices):
        """The later of two picks, since those are the rarer."""
        case, history = list(self.kept.values())[max(choices.below(len(self.kept)) for _ in range(2))]
        moves = MoveList(history, self.target.capabilities(history.model, case.context), strict=False)
        choices.repeat(8, moves.draw)
        return dataclasses.replace(case, ops=(*case.ops, *moves.ops))


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-corpus", description=__doc__)
    parser.add_argument("names", nargs="+", help="faults in faults.toml")
    parser.add_argument("--seeds", type=int, default=20)
    arguments, faults, ratios = parser.parse_args(), read_faults(), []
    jobs = [(method, seed) for seed in range(arguments.seeds) for method in ("detect", "learning")]
    print("operations until the first failure, at the median: drawn afresh, and with a corpus")
    with ThreadPoolExecutor(2) as pool:
        hunts = pool.map(lambda name: hunt(faults[name], jobs), arguments.names)
        for name, results in zip(arguments.names, hunts, strict=True):
            counts = [result["n_ops"] if result else float("inf") for result in results]
            afresh, learning = (statistics.median(counts[i::2]) for i in range(2))
            ratios.append(learning / afresh)
            print(f"{name:<44}{afresh:>8g}{learning:>8g}", flush=True)
    print(f"with a corpus it takes {statistics.geometric_mean(ratios):.2f} times as many")


if __name__ == "__main__":
    main()
