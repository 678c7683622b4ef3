"""Holds vLLM's stand-in worker to the real runner: the same cases run on both, and must get the same verdicts."""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import subprocess
import sys
import time

import kvcheck
from kvcheck.ext import options_of
from tools.drawing import drawn_case

ARCHS = ("llama", "granitehybrid", "gemma3", "mamba2", "lfm2", "gemma2", "nemotron_h", "falcon-h1")


def verdict(outcome):
    """A wrong read shows as wrong blocks on one, and as wrong logits on the other."""
    if outcome.unsupported or not outcome.failure:
        return "skipped" if outcome.unsupported else "passed"
    return "wrong output" if outcome.failure.kind in ("wrong blocks", "wrong logits") else str(outcome.failure.kind)


def summary(outcome):
    """A failure ends a case sooner on the stand-in. With several completions, the two count reuse in other ways."""
    reused = None if outcome.failure else [each.reused for each in outcome.served if each.is_plain]
    return {"verdict": verdict(outcome), "reused": reused}


def spelled_out(target, case):
    """The two have other defaults, and the stand-in always takes images."""
    options = {name: value for name, value in options_of(target, case).items() if name != "takes_images"}
    return dataclasses.replace(case, context=kvcheck.ServerOptions(**options))


def on_the_stand_in(cases):
    """In a process of its own, since each target gives vLLM its platform."""
    texts = json.dumps([kvcheck.format_case(case) for case in cases])
    command = [sys.executable, "-m", "tools.hold_vllm", "--stand-in"]
    return json.loads(subprocess.check_output(command, input=texts, text=True).splitlines()[-1])


def on_the_real_runner(seed, length, seconds):
    target = kvcheck.load_target("vllm-engine")
    target.isolated = False
    for index, arch in enumerate(itertools.cycle(ARCHS)):
        if time.process_time() > seconds:
            return
        case = drawn_case(target, arch, seed + index, 3 * index + 2, length=length)  # not a long conversation's turn
        outcome = kvcheck.run_case(target, case)
        words = outcome.unsupported or (outcome.failure and outcome.failure.message)
        print(f"{index:<4}{arch:<15}{verdict(outcome):<14}{words or ''}", flush=True)
        if outcome.failure:
            print(kvcheck.format_case(case), flush=True)
        if not outcome.unsupported:
            yield spelled_out(target, case), summary(outcome)


def main():
    parser = argparse.ArgumentParser(prog="tools/run hold-vllm", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1800, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--length", type=int, default=6)
    parser.add_argument("--stand-in", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stand_in:
        cases = map(kvcheck.parse_case, json.load(sys.stdin))
        print(json.dumps([summary(kvcheck.run_case("vllm", case)) for case in cases]))
        return 0
    if importlib.util.find_spec("vllm") is None:  # it has an environment of its own
        python = subprocess.check_output(["ci/install-vllm-engine"], text=True).strip()
        return subprocess.run([python, "-m", "tools.hold_vllm", *sys.argv[1:]], check=False).returncode
    ran = [*on_the_real_runner(arguments.seed, arguments.length, arguments.seconds)]
    pairs = [(*each, other) for each, other in zip(ran, on_the_stand_in([case for case, _ in ran]), strict=True)]
    for case, real, stand_in in pairs:
        if real != stand_in:
            print(f"real runner: {real}\nstand-in:    {stand_in}\n{kvcheck.format_case(case)}")
    n_agreed, n_alike = (sum(real[key] == other[key] for _, real, other in pairs) for key in ("verdict", "reused"))
    print(f"Of {len(pairs)} cases, {n_agreed} have the same verdict, and {n_alike} the same counts of reused tokens.")
    return n_agreed < len(pairs) or not pairs


if __name__ == "__main__":
    sys.exit(main())
