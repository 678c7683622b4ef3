"""Plants faults on top of each engine, and hunts them with that engine's known file. Exits 1 under 95% caught."""

import argparse
import sys
from pathlib import Path

import kvcheck
from tools.faults.on_top import FAULTS

KNOWN = Path(__file__).parents[1] / "known"
ARCHS = {
    "llama.cpp": ("llama", "gemma3", "cohere2", "granitehybrid"),
    "transformers": ("gemma3", "mamba", "mamba2", "falcon-h1"),
    "mlx-lm": ("gemma2", "gemma3", "llama4", "mamba"),
}
"""Those that the widest entries of each file are for."""


def is_caught(engine, fault, arch, seed=0):
    """By a finding whose case does not fail in that way without the fault."""
    known = KNOWN / f"{engine}-{kvcheck.load_target(engine).version}.toml"
    result = kvcheck.find_faults(f"tools.faults.on_top:{engine}+{fault}", arch, known=known, seed=seed, max_findings=1)
    return any(kvcheck.replay(finding.case, engine).failure != finding.failure for finding in result.findings)


def applies(engine, fault):
    ops = kvcheck.load_target(engine).capabilities(kvcheck.tiny_model("llama"), kvcheck.ContextOptions()).ops
    return {*FAULTS[fault], *([fault.removeprefix("after-")] if fault.startswith("after-") else [])} <= set(ops)


def main():
    parser = argparse.ArgumentParser(prog="tools/run score-known", description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ARCHS))
    parser.add_argument("--seed", type=int, default=0)
    arguments, shares = parser.parse_args(), []
    for engine in arguments.engines:
        trials = [(fault, arch) for arch in ARCHS[engine] for fault in FAULTS if applies(engine, fault)]
        n_caught = 0
        for fault, arch in trials:
            n_caught += (caught := is_caught(engine, fault, arch, arguments.seed))
            if not caught:
                print(f"{engine}: {fault} escapes on {arch}", flush=True)
        print(f"{engine}: {n_caught} of {len(trials)} caught", flush=True)
        shares.append(n_caught / len(trials))
    return min(shares) < 0.95


if __name__ == "__main__":
    sys.exit(main())
