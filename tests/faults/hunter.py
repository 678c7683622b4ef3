"""Looks for a fault in whichever engine is importable, by each of several methods, and prints JSON."""

import itertools
import json
import sys
import warnings

import numpy as np

import kvcheck
from kvcheck.fuzz.options import EXAMPLES, SearchOptions
from kvcheck.fuzz.runner import Runner
from kvcheck.fuzz.search import Search, take_turns
from kvcheck.fuzz.strategies import USUAL_LENGTH, CaseMaker, entropies
from kvcheck.models import tiny
from kvengine import Batch


def shrink(target, archs, seed):
    """What `kvcheck run` does, up to its first finding."""
    with Runner(target) as runner:
        searches = [Search(runner, arch, SearchOptions(seed=seed)) for arch in archs]
        for result in take_turns(searches, None):
            for finding in result.findings:
                n_ops = finding.n_ops_before + sum(s.result.tally.n_ops for s in searches if s.result is not result)
                failure = finding.failure
                details = {"length": len(finding.case.ops), "kind": failure.kind, "explanation": failure.explanation}
                return {"n_ops": n_ops, "case": kvcheck.format_case(finding.case), **details}
    return None


def first_failure(target, makers, seed, n_cases=EXAMPLES):
    n_ops = 0
    for entropy in itertools.islice(entropies(seed, USUAL_LENGTH), n_cases):
        for make in makers:
            outcome = kvcheck.run_case(target, make(entropy))
            n_ops += outcome.tally.n_ops
            if outcome.failure:
                return {"n_ops": n_ops}
    return None


def detect(target, archs, seed):
    """The same cases, without shrinking."""
    return first_failure(target, [CaseMaker(target, arch, {}) for arch in archs], seed)


def glance(target, archs, seed):
    return first_failure(target, [CaseMaker(target, arch, {}) for arch in archs], seed, 25)


def self_replay(target, archs, seed):
    return first_failure(target, [CaseMaker(target, arch, {}, self_replay=True) for arch in archs], seed)


def faint_weights(target, archs, seed):
    """The fuzzer on N(0, 0.01) weights. A model seed of their own keeps them apart from the cached models."""
    usual, rng = tiny.random_values, np.random.default_rng(seed)
    tiny.random_values = lambda weight, seed: rng.normal(0, 0.01, weight.shape).astype(np.float32)
    try:
        return first_failure(target, [CaseMaker(target, arch, {"seed": -1 - seed}) for arch in archs], seed)
    finally:
        tiny.random_values = usual


def prefill_then_decode(target, archs, seed):
    """The usual test: 24 tokens at once, against 12 at once and then one by one."""

    def logits(model, lengths):
        session, rows, start = target.open(model, kvcheck.ContextOptions()), [], 0
        for n in lengths:
            span = range(start, start := start + n)
            rows.append(session.decode(Batch([seed + 3 * i for i in span], [(0,)] * n, span, [True] * n)))
        return np.concatenate(rows)

    for model in map(kvcheck.tiny_model, archs):
        try:
            if not np.allclose(logits(model, [24]), logits(model, [12, *[1] * 12]), atol=1e-4):
                return {}
        except Exception:
            return {}
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)  # a faulty engine computes with garbage
    name, archs, jobs = json.loads(sys.argv[1])
    print(json.dumps([globals()[method](kvcheck.load_target(name), archs, seed) for method, seed in jobs]))
