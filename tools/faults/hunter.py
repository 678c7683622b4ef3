"""Looks for a fault in whichever engine is importable, by each of several methods, and prints JSON."""

import dataclasses
import itertools
import json
import sys
import warnings
from types import SimpleNamespace

import numpy as np

import kvcheck
from kvcheck.generate.choices import SeededChoices
from kvcheck.generate.far import DEAR_TURNS, TURNS
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.models import tiny
from kvcheck.protocols.declarations import EXAMPLES
from kvcheck.search.loop import Search, in_turns
from kvcheck.search.options import SearchOptions
from kvcheck.workers.pool import Pool
from kvengine import Batch
from tools.drawing import drawn_case
from tools.score_corpus import Corpus


def shrink(target, archs, seed):
    """What `kvcheck run` does, up to its first finding."""
    with Pool(target) as pool:
        searches = [Search(pool, Recipe(arch), SearchOptions(seed=seed)) for arch in archs]
        for result in in_turns([(search.result, search.steps()) for search in searches]):
            for finding in result.findings:
                n_ops = finding.n_ops_before + sum(s.result.tally.n_ops for s in searches if s.result is not result)
                failure = finding.failure
                details = {"length": len(finding.case.ops), "kind": failure.kind, "explanation": failure.explanation}
                return {"n_ops": n_ops, "case": kvcheck.format_case(finding.case), **details}
    return None


def first_failure(target, archs, seed, n_cases=EXAMPLES, **recipe):
    n_ops = 0
    for index in range(n_cases):
        for arch in archs:
            outcome = kvcheck.run_case(target, drawn_case(target, arch, seed, index, **recipe))
            n_ops += outcome.tally.n_ops
            if outcome.failure:
                return {"n_ops": n_ops}
    return None


def quick(target, archs, seed):
    """The short cases, without shrinking. They are the same on every seed."""
    if not QUICK:
        QUICK.append(first_short_failure(target, archs))
    return QUICK[0]


QUICK = []


def first_short_failure(target, archs):
    level, n_ops = level_of(target), 0
    tours = [level.tours(target, level.survey(target, Recipe(arch)).blank, {}) for arch in archs]
    for tour in filter(None, itertools.chain(*itertools.zip_longest(*tours))):
        legs = tour.legs
        while legs:
            layout = level.lay_out(target, dataclasses.replace(tour, legs=legs))
            outcome = kvcheck.run_case(target, layout.case)
            n_ops += outcome.tally.n_ops
            if outcome.failure:
                return {"n_ops": n_ops}
            legs = layout.rest
    return None


def detect(target, archs, seed):
    """All the cases of a default run, without shrinking."""
    return quick(target, archs, seed) or first_failure(target, archs, seed)


CATCHES = []
"""The architecture and the place of each case that has caught the fault, the latest first."""


def far_first(target, archs, seed, groups=(TURNS, range(EXAMPLES))):
    """The cases of a default run, the likeliest first. Each stands by itself, so the order changes nothing."""
    archs = sorted(archs, key=lambda arch: {"granitehybrid": 0, "gemma3": 1}.get(arch, 2))  # these have most parts
    places = [(arch, index) for group in groups for arch in archs for index in group]
    for arch, index in dict.fromkeys((*CATCHES, *places)):
        if failure := kvcheck.run_case(target, drawn_case(target, arch, seed, index)).failure:
            CATCHES.insert(0, (arch, index))
            return {"arch": arch, "index": index, "kind": failure.kind}
    return None


def far_only(target, archs, seed):
    return far_first(target, archs, seed, [TURNS])


def dear_first(target, archs, seed):
    """The far cases of a run of 200."""
    return far_first(target, archs, seed, [DEAR_TURNS, TURNS])


def learning(target, archs, seed):
    """As `detect`, but every other small case goes on from one that first met an operation in some state."""
    corpora, n_ops = {arch: Corpus(target) for arch in archs}, 0
    for index, (arch, corpus) in itertools.product(range(EXAMPLES), corpora.items()):
        is_drawn = index % 2 == 0 or index in TURNS
        case = drawn_case(target, arch, seed, index) if is_drawn else corpus.mutant(SeededChoices(seed, index))
        outcome = kvcheck.run_case(target, case)
        n_ops += outcome.tally.n_ops
        if outcome.failure:
            return {"n_ops": n_ops}
        if index not in TURNS:
            corpus.learn(case)
    return None


def glance(target, archs, seed):
    return first_failure(target, archs, seed, 25)


def self_replay(target, archs, seed):
    return first_failure(target, archs, seed, self_replay=True)


def opaque(target, archs, seed):
    """Through an adapter with no `forward`, whose arithmetic kvcheck cannot take on trust."""

    def capabilities(model, options):
        return dataclasses.replace(target.capabilities(model, options), shares_arithmetic=False)

    hidden = SimpleNamespace(name=target.name, capabilities=capabilities, open=target.open)
    return first_short_failure(hidden, archs) or first_failure(hidden, archs, seed)


def faint_weights(target, archs, seed):
    """The fuzzer on N(0, 0.01) weights. A model seed of their own keeps them apart from the cached models."""
    usual, rng = tiny.random_values, np.random.default_rng(seed)
    tiny.random_values = lambda weight, seed: rng.normal(0, 0.01, weight.shape).astype(np.float32)
    try:
        return first_failure(target, archs, seed, fixed={"seed": -1 - seed})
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
