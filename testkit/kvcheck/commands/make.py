"""`kvcheck make`."""

from pathlib import Path

from kvcheck.commands import PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.errors import UsageError
from kvcheck.models.tiny import tiny_model


def main(
    *,
    arch: str | None,
    like: Path | None,
    lib: str | None,
    output: Path,
    settings: list[str] | None,
    seed: int,
    dtype: str,
) -> int:
    if arch is None or like is not None:
        raise UsageError("name an architecture")
    model = tiny_model(arch, **{"seed": seed, **parse_settings(settings)})
    model.save(output, dtype=dtype.lower())
    n_weights = sum(array.size for array in model.weights.values())
    print(f"wrote {output}: {model.arch}, {model.memory_spec.kind} memory, {n_weights:,} weights")
    return PASSED
