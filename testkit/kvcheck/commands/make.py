"""`kvcheck make`."""

from pathlib import Path

from kvcheck.commands import PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.errors import UsageError
from kvcheck.models.building import arch_like, build_model, settings_for
from kvcheck.models.hf.mlx_folder import save_for_mlx_lm
from kvcheck.models.writing import format_of
from kvcheck.native.build import find_build
from kvcheck.protocols.exporter import Exporter
from kvcheck.registry.choice import as_target
from kvcheck.registry.entry_points import registered
from kvengine import Model


def main(
    *,
    arch: str | None,
    like: Path | None,
    lib: str | None,
    output: Path,
    settings: list[str] | None,
    seed: int,
    dtype: str,
    for_mlx_lm: bool,
) -> int:
    build = find_build(lib) if lib else None
    values = {"seed": seed, **parse_settings(settings), **({"like": str(like)} if like else {})}
    if (arch is None) == ("like" not in values):
        raise UsageError("name an architecture, or give --like with a config.json or a GGUF file, but not both")
    source = Path(str(values.get("like", "")))
    if "like" in values and output.resolve() in (source.resolve(), source.resolve().parent):
        raise UsageError(f"writing to {output} would replace {source}; give another --output")
    exporter = _exporter_for(values.get("format"))
    if exporter:
        if for_mlx_lm or format_of(output) == "gguf" or dtype.lower() != "f32":
            raise UsageError(f"an export for {values['format']} is a folder of its own layout, in f32")
        del values["format"]
    values = settings_for(arch or "", values, "mlx" if for_mlx_lm else format_of(output))
    model = build_model(arch or arch_like(source, build), values, build)
    if exporter:
        exporter.save(model, output)
    elif for_mlx_lm:
        save_for_mlx_lm(model, output, dtype.lower())
    else:
        model.save(output, dtype=dtype.lower())
    if isinstance(model, Model):
        size = f"{sum(array.size for array in model.weights.values()):,} weights"
    else:
        files = output.iterdir() if output.is_dir() else [output]
        size = f"{sum(file.stat().st_size for file in files) / 1e6:.1f} MB"
    print(f"wrote {output}: {model.arch}, {model.memory_spec.kind} memory, {size}")
    if isinstance(model, Model) and format_of(output) == "gguf":
        pins = model.architecture.llama_cpp_pins.items()
        if flags := [f"--set {name}={value}" for name, value in pins if getattr(model.hparams, name) != value]:
            print(f"llama.cpp loads it, but hard-codes other values; for the same logits there, add {' '.join(flags)}")
    return PASSED


def _exporter_for(model_format: object) -> Exporter | None:
    """A target's name stands for its engine's own format."""
    if model_format not in tuple(registered()):
        return None
    exporter = getattr(as_target(str(model_format)), "exporter", None)
    if not isinstance(exporter, Exporter):
        raise UsageError(f"{model_format} has no format of its own; leave out --set format")
    return exporter
