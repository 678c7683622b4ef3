"""Every architecture that can be named here, for `kvcheck list`."""

from dataclasses import dataclass
from typing import Any

from kvcheck.models import long_tail
from kvcheck.models.long_tail import HOW_TO_GET, LIBRARIES, installed
from kvcheck.native.build import Build
from kvengine.ext import Architecture, Source, architectures, folded_name


@dataclass(frozen=True)
class Listing:
    name: str
    memory: str
    oracle: str
    formats: tuple[str, ...]


def listings(build: Build | None = None) -> list[Listing]:
    """The exact architectures, and then the long tail of the libraries that are installed."""
    exact = [Listing(a.name, _memory(a), "exact", ("gguf", "hf")[: 1 + bool(a.hf_type)]) for a in architectures()]
    taken = {folded_name(name) for a in architectures() for name in (a.name, a.hf_type or "")}
    tail: dict[str, Listing] = {}
    for model_format in LIBRARIES:
        for name in installed(model_format, build):
            if folded_name(name) not in taken and (kind := long_tail.memory_kind(name, model_format, build)):
                row = tail.get(folded_name(name)) or Listing(name, kind, "self-replay", ())
                tail[folded_name(name)] = Listing(row.name, row.memory, row.oracle, (model_format, *row.formats))
    return [*exact, *sorted(tail.values(), key=lambda row: row.name)]


def _memory(architecture: Architecture[Any]) -> str:
    spec = architecture.create_memory(architecture.load_hparams(Source({})))
    return f"{spec.kind}+images" if spec.patch_width else spec.kind


def missing_libraries(build: Build | None = None) -> dict[str, str]:
    """Each library that would add to the listings, with how to get it."""
    return {LIBRARIES[each]: HOW_TO_GET[each] for each in LIBRARIES if not installed(each, build)}
