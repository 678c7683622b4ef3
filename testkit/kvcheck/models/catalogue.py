"""Every model that a case can name: those the engine has an architecture for, and the rest."""

import contextlib
import difflib
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kvcheck.models.long_tail import index
from kvcheck.models.long_tail.gguf_header import is_gguf, read_gguf_header
from kvcheck.models.long_tail.gguf_model import GgufFile
from kvcheck.models.long_tail.gguf_recipes import NOT_CAUSAL
from kvcheck.models.long_tail.hf_model import HfFolder, read_config
from kvcheck.models.long_tail.index import HOW_TO_GET, LIBRARIES, folded, installed, spelling
from kvcheck.models.long_tail.writing import format_of
from kvcheck.models.tiny import tiny_model
from kvengine import Model, ModelError
from kvengine.ext import MemorySpec, Source, architectures, find_architecture, unknown


class AnyModel(Protocol):
    """What the harness needs of a model. A `kvengine.Model` is one, and the only kind that the exact oracle judges.

    Another may also have `unfit`, the reason why it cannot be judged, and `rounding`, the narrowest number format
    that its activations pass through.
    """

    @property
    def arch(self) -> str: ...

    @property
    def n_vocab(self) -> int: ...

    @property
    def memory_spec(self) -> MemorySpec: ...

    def __hash__(self) -> int: ...

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        """A GGUF file if `path` ends in .gguf, else a Hugging Face folder. `ModelError` if it lacks that format."""


@dataclass(frozen=True)
class Listing:
    name: str
    memory: str
    oracle: str
    formats: tuple[str, ...]


def canonical_name(arch: str) -> str:
    """Raises `ModelError`, with suggestions, for an unknown name."""
    return _exact_name(arch) or _in_long_tail(arch, None)[0]


def build_model(arch: str, settings: Mapping[str, Any]) -> AnyModel:
    """Cached. `settings` holds the seed and hyperparameters of a tiny model, or else the `path` of a real one.

    With `like`, the path of a config.json or a GGUF file, the tiny model is a shrunk copy of that. A long-tail name
    takes a `format`, which says whose model is meant where transformers and llama.cpp both have one.
    """
    if "path" in settings:
        if len(settings) > 1:
            raise ModelError("a model's path leaves no seed or hyperparameter to choose")
        model = open_model(_path(settings, "path"))
    elif "like" in settings:
        model = _like(_path(settings, "like"), _modified(_path(settings, "like")), _frozen(settings))
    elif _exact_name(arch):
        return tiny_model(arch, **settings)
    else:
        return _long_tail(arch, _frozen(settings), os.environ.get("KVCHECK_LLAMA_CPP"))
    if _identity(model.arch) != _identity(arch):
        raise ModelError(f"{settings.get('path') or settings['like']} is a {model.arch} model, not {arch}")
    return model


def settings_for(arch: str, settings: Mapping[str, Any], model_format: str | None) -> dict[str, Any]:
    """With the format that a target reads, where that decides which model a name means."""
    if model_format and "like" in settings:
        path = _path(settings, "like")
        if path.exists() and is_gguf(path) != (model_format == "gguf"):
            wanted = "a GGUF file" if model_format == "gguf" else "a config.json"
            raise ModelError(f"a model like {path} keeps that file's format, and one like {wanted} is needed here")
    if model_format is None or settings.keys() & {"like", "path"} or _exact_name(arch):
        return dict(settings)
    if settings.get("format", model_format) != model_format:
        raise ModelError(f"the format must be {model_format} here, not {settings['format']}")
    return {**settings, "format": model_format}


def arch_like(path: str | os.PathLike[str]) -> str:
    """The architecture of the tiny model that is like this config.json or GGUF file."""
    return _like(Path(path), _modified(Path(path)), "{}").arch


def open_model(path: Path) -> AnyModel:
    return _opened(path, _modified(path))


def hparam_draws(arch: str, settings: Mapping[str, Any]) -> Mapping[str, tuple[Any, ...]]:
    """The hyperparameters worth varying, each with its usual value first."""
    model = build_model(arch, settings)
    return type(model.hparams).draws() if isinstance(model, Model) and "path" not in settings else {}


def listings() -> list[Listing]:
    """The exact architectures, and then the long tail of the libraries that are installed."""
    exact = [
        Listing(
            a.name, a.create_memory(a.load_hparams(Source({}))).kind, "exact", ("gguf", "hf")[: 1 + bool(a.hf_type)]
        )
        for a in architectures()
    ]
    taken = {folded(name) for a in architectures() for name in (a.name, a.hf_type or "")}
    tail: dict[str, Listing] = {}
    for model_format in LIBRARIES:
        for name in installed(model_format):
            if folded(name) not in taken and (kind := index.memory_kind(name, model_format)):
                row = tail.get(folded(name)) or Listing(name, kind, "self-replay", ())
                tail[folded(name)] = Listing(row.name, row.memory, row.oracle, (model_format, *row.formats))
    return [*exact, *sorted(tail.values(), key=lambda row: row.name)]


def missing_libraries() -> dict[str, str]:
    """Each library that would add to the listings, with how to get it."""
    return {LIBRARIES[each]: HOW_TO_GET[each] for each in LIBRARIES if not installed(each)}


class _EitherFormat:
    """A long-tail name with no format. It is the default one's model, until it is saved in the other."""

    def __init__(self, arch: str, settings: Mapping[str, Any]) -> None:
        self.arch, self._default = _in_long_tail(arch, None)
        self._settings = settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._in(self._default), name)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        self._in(format_of(Path(path))).save(path, dtype=dtype)

    def _in(self, model_format: str) -> AnyModel:
        return build_model(self.arch, {**self._settings, "format": model_format})


@functools.lru_cache(maxsize=32)
def _long_tail(arch: str, frozen: str, llama_cpp: str | None) -> AnyModel:
    settings = json.loads(frozen)
    if "format" not in settings:
        return _EitherFormat(arch, settings)
    if (model_format := settings.pop("format")) not in tuple(LIBRARIES):
        raise ModelError(unknown("format", model_format, LIBRARIES))
    return index.build(*_in_long_tail(arch, model_format), settings.pop("seed", 0), settings)


@functools.lru_cache(maxsize=8)
def _like(path: Path, modified: int, frozen: str) -> AnyModel:
    settings = json.loads(frozen)
    return index.build_like(path, settings.pop("seed", 0), settings)


@functools.lru_cache(maxsize=1)
def _opened(path: Path, modified: int) -> AnyModel:
    arch = None
    with contextlib.suppress(ModelError, OSError):  # the engine has its own words for a file that it cannot read
        arch = read_config(path)["model_type"] if path.is_dir() else read_gguf_header(path).arch
    if arch is None or _exact_name(arch):
        return Model.load(path)
    return HfFolder(path) if path.is_dir() else GgufFile(path)


def _exact_name(arch: str) -> str | None:
    with contextlib.suppress(ModelError):
        return find_architecture(arch).name
    return None


def _identity(arch: str) -> str:
    return folded(_exact_name(arch) or arch)


def _in_long_tail(arch: str, wanted: str | None) -> tuple[str, str]:
    """The name in its library's spelling, and that library's format."""
    formats = [wanted] if wanted else list(LIBRARIES)
    for each in formats:
        if name := spelling(arch, installed(each)):
            return name, each
    for each in formats:
        if not installed(each) and spelling(arch, index.recorded(each)):
            raise ModelError(
                f"the architecture {arch} comes from {LIBRARIES[each]}, which is missing: {HOW_TO_GET[each]}"
            )
    if name := spelling(arch, NOT_CAUSAL):
        raise ModelError(f"llama.cpp's {name} cannot be checked: {NOT_CAUSAL[name]}")
    for each in LIBRARIES.keys() - formats:
        if spelling(arch, installed(each)):
            raise ModelError(f"{LIBRARIES[formats[0]]} has no architecture {arch}; {LIBRARIES[each]} has")
    exact = [architecture.name for architecture in architectures()]
    known = {folded(name): name for name in (*(n for each in formats for n in installed(each)), *exact)}
    near = [known[name] for name in difflib.get_close_matches(folded(arch), known, n=3)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    more = ", and the others that `kvcheck list` shows" if len(known) > len(exact) else ""
    raise ModelError(f"unknown architecture {arch!r}.{hint} The choices are: {', '.join(exact)}{more}")


def _frozen(settings: Mapping[str, Any]) -> str:
    if type(settings.get("seed", 0)) is not int:
        raise ModelError(f"the seed must be a whole number, not {settings['seed']!r}")
    values = {key: value for key, value in settings.items() if (key, value) != ("seed", 0) and key != "like"}
    try:
        return json.dumps(values, sort_keys=True)
    except TypeError as error:
        raise ModelError(f"a setting must be plain data: {error}") from None


def _path(settings: Mapping[str, Any], key: str) -> Path:
    if not isinstance(settings[key], str | os.PathLike):
        raise ModelError(f"a model's {key} must be a path, not {settings[key]!r}")
    return Path(settings[key])


def _modified(path: Path) -> int:
    file = path / "config.json" if path.is_dir() else path
    return max((each.stat().st_mtime_ns for each in (path, file) if each.exists()), default=0)
