"""`kvcheck make`."""

from collections.abc import Iterator
from pathlib import Path

from kvcheck.commands import PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.errors import UsageError
from kvcheck.fixtures.encoders import Encoder
from kvcheck.fixtures.fixture import Fixture, Made
from kvcheck.fixtures.vision import Seeing, mmproj_of
from kvcheck.models.adapter import Adapter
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
    says: str | None,
    vision: bool,
    adapter: bool,
    adapter_seed: int | None,
    keep_tokenizer: bool,
) -> int:
    values = {"seed": seed, **parse_settings(settings), **({"like": str(like)} if like else {})}
    if (arch is None) == ("like" not in values):
        raise UsageError("name an architecture, or give --like with a config.json or a GGUF file, but not both")
    source = Path(str(values.get("like", "")))
    if "like" in values and output.resolve() in (source.resolve(), source.resolve().parent):
        raise UsageError(f"writing to {output} would replace {source}; give another --output")
    if exporter := _exporter_for(values.get("format")):
        if for_mlx_lm or format_of(output) == "gguf" or dtype.lower() != "f32":
            raise UsageError(
                f"an export for {values['format']} is a folder, in f32; leave out --dtype, and .gguf from --output"
            )
        del values["format"]
    fixture = Fixture(
        arch=arch,
        settings=values,
        dtype=dtype.lower(),
        says=says,
        vision=vision,
        adapter=0 if adapter and adapter_seed is None else adapter_seed,
        keep_tokenizer=keep_tokenizer,
        build=find_build(lib) if lib else None,
    )
    if (exporter or for_mlx_lm) and (vision or keep_tokenizer or fixture.adapter is not None):
        raise UsageError("--vision, --adapter and --keep-tokenizer are for a GGUF file or a plain folder")
    made: Made
    if exporter:
        exporter.save(made := fixture.model("hf"), output)
    elif for_mlx_lm:
        save_for_mlx_lm(made := fixture.model("mlx"), output, fixture.dtype)
    else:
        made = fixture.write(output)
    print(*_news(made, output), sep="\n")
    return PASSED


def _news(made: Made, output: Path) -> Iterator[str]:
    is_gguf = format_of(output) == "gguf"
    if isinstance(made, Encoder):
        yield f"wrote {output}: a model that {'ranks' if made.ranks else 'embeds'} texts, {_megabytes(output)}"
    elif isinstance(made, Adapter):
        yield f"wrote {output}: an adapter for {len(made.factors)} weights of {made.model.arch}"
    elif isinstance(made, Seeing):
        yield from _news(made.text, output)
        yield f"wrote {mmproj_of(output)}: its image encoder" if is_gguf else "it has an image encoder and a processor"
    elif not isinstance(made, Model):
        yield f"wrote {output}: {made.arch}, {made.memory_spec.kind} memory, {_megabytes(output)}"
    else:
        n_weights = sum(array.size for array in made.weights.values())
        yield f"wrote {output}: {made.arch}, {made.memory_spec.kind} memory, {n_weights:,} weights"
        pins = made.architecture.llama_cpp_pins.items() if is_gguf else ()
        if flags := [f"--set {name}={value}" for name, value in pins if getattr(made.hparams, name) != value]:
            yield f"llama.cpp loads it, but hard-codes other values; for the same logits there, add {' '.join(flags)}"


def _megabytes(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6:.1f} MB"


def _exporter_for(model_format: object) -> Exporter | None:
    """A target's name stands for its engine's own format."""
    if model_format not in tuple(registered()):
        return None
    exporter = getattr(as_target(str(model_format)), "exporter", None)
    if not isinstance(exporter, Exporter):
        raise UsageError(f"{model_format} has no format of its own; leave out --set format")
    return exporter
