"""`kvcheck make`."""

from pathlib import Path

from kvcheck.commands import PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.models.tiny import tiny_model


def main(*, arch: str, output: Path, settings: list[str] | None, seed: int, dtype: str) -> int:
    model = tiny_model(arch, **{"seed": seed, **parse_settings(settings)})
    model.save(output, dtype=dtype.lower())
    n_weights = sum(array.size for array in model.weights.values())
    print(f"wrote {output}: {model.arch}, {model.memory_spec.kind} memory, {n_weights:,} weights")
    return PASSED
