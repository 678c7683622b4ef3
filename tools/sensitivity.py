"""For the models of far cases: each smallest fault's median effect, and the share of places where float32 shows it."""

import argparse
import statistics

import kvcheck
from kvcheck.generate.far_models import far_hparams
from kvcheck.oracle.tolerance import ROUNDING
from tools.faults.planting import ONE_OF_EACH_KIND

LENGTHS = (16, 256, 4096)


def effects(arch, n_tokens):
    """At about 32 places, with the rotation that a target with float32 angles is given."""
    hparams = far_hparams(kvcheck.tiny_model(arch), (), 0, kvcheck.Arithmetic(f32_angles=True, exact_halves=True))
    return kvcheck.sensitivity(kvcheck.tiny_model(arch, **hparams), n_tokens=n_tokens, stride=n_tokens // 32 | 1)


def cell(sizes):
    share = statistics.mean(size > ROUNDING["f32"] for size in sizes) if sizes else None
    return f"{statistics.median(sizes):>12.1e}{share:>6.0%}" if sizes else f"{'-':>18}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="tools/run sensitivity", description=__doc__)
    parser.add_argument("archs", nargs="*", default=ONE_OF_EACH_KIND)
    archs = parser.parse_args().archs
    print(f"{'tokens':<38}", *(f"{n:>18,}" for n in LENGTHS), sep="")
    for arch in archs:
        columns = [effects(arch, n) for n in LENGTHS]
        for fault in columns[0]:
            print(f"{arch:<16}{fault:<22}", *(cell(column.get(fault)) for column in columns), sep="", flush=True)
