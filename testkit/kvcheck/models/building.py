"""Every model that a case can name: tiny, shrunk from a real one, or read from a file. Other folders ask here."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcheck.models import long_tail
from kvcheck.models.gguf.header import is_gguf, read_gguf_header
from kvcheck.models.gguf.model import GgufFile
from kvcheck.models.hf.model import HfFolder, read_config
from kvcheck.models.listing import Listing, listings, missing_libraries
from kvcheck.models.long_tail import LIBRARIES
from kvcheck.models.names import canonical_name, every_name, exact_name, in_long_tail, same_architecture
from kvcheck.models.promoted import is_promoted, means_exact
from kvcheck.models.protocol import AnyModel, is_trained
from kvcheck.models.served import SERVED, ServedModel
from kvcheck.models.sizes import NEVER_CROSSED, Q8_BLOCK
from kvcheck.models.tiny import tiny_model
from kvcheck.models.writing import format_of
from kvcheck.native.build import Build
from kvengine import Model, ModelError
from kvengine.ext import unknown

__all__ = [
    "AnyModel",
    "Listing",
    "arch_like",
    "arch_of",
    "build_model",
    "canonical_name",
    "every_name",
    "hparam_draws",
    "is_trained",
    "listings",
    "missing_libraries",
    "open_model",
    "same_architecture",
    "settings_for",
    "sizes_for",
]


def build_model(arch: str, settings: Mapping[str, Any], build: Build | None = None) -> AnyModel:
    """Cached. `settings` holds the seed and hyperparameters of a tiny model, or else the `path` of a real one.

    With `like`, the path of a config.json or a GGUF file, the tiny model is a shrunk copy of that. A long-tail name
    takes a `format`, which says whose model is meant where transformers and llama.cpp both have one.
    `build` is the llama.cpp that completes such a model, if it is not the user's default one.
    """
    if SERVED in settings:
        return ServedModel(str(settings[SERVED]))
    if "path" in settings:
        if len(settings) > 1:
            raise ModelError(
                "a model from a file has its own weights and sizes, so no seed or hyperparameter can be set"
            )
        model = open_model(_path(settings, "path"), build)
    elif "like" in settings:
        model = _like(_path(settings, "like"), _modified(_path(settings, "like")), _frozen(settings), build)
    elif means_exact(arch, settings):
        return tiny_model(arch, **settings)
    else:
        return _long_tail(arch, _frozen(settings), build)
    if not same_architecture(model.arch, arch):
        raise ModelError(f"{settings.get('path') or settings['like']} is a {model.arch} model, not {arch}")
    return model


def settings_for(arch: str, settings: Mapping[str, Any], model_format: str | None) -> dict[str, Any]:
    """With the format that a target reads, where that decides which model a name means."""
    if model_format and "like" in settings:
        path = _path(settings, "like")
        if path.exists() and is_gguf(path) != (model_format == "gguf"):
            wanted = "a GGUF file" if model_format == "gguf" else "a config.json"
            raise ModelError(f"a model like {path} keeps that file's format, and one like {wanted} is needed here")
    if model_format is None or settings.keys() & {"like", "path"} or means_exact(arch, settings):
        return dict(settings)
    if model_format == "mlx":  # a type that transformers has keeps that format, so that a case suits both
        model_format = in_long_tail(arch, model_format, None)[1]
    if settings.get("format", model_format) != model_format:
        raise ModelError(f"the format must be {model_format} here, not {settings['format']}")
    return {**settings, "format": model_format}


def arch_like(path: str | os.PathLike[str], build: Build | None = None) -> str:
    """The architecture of the tiny model that is like this config.json or GGUF file."""
    return _like(Path(path), _modified(Path(path)), "{}", build).arch


def arch_of(path: Path, default: str | None = None) -> str:
    """That of a model's file or folder, without loading it. With no `default`, one that cannot be read raises."""
    with contextlib.suppress(ModelError, OSError):
        arch: str = read_config(path)["model_type"] if path.is_dir() else read_gguf_header(path).arch
        return exact_name(arch) or arch
    return default or open_model(path).arch


def open_model(path: Path, build: Build | None = None) -> AnyModel:
    return _opened(path, _modified(path), build)


def hparam_draws(model: AnyModel) -> Mapping[str, tuple[Any, ...]]:
    """The hyperparameters worth varying, each with its usual value first."""
    if is_trained(model):
        return {}
    return type(model.hparams).draws() if isinstance(model, Model) else getattr(model, "draws", {})


def sizes_for(model: AnyModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with which a tiny model takes these context options, which it does not take as it is."""
    draws, needed = hparam_draws(model), getattr(model, "options", {})
    wanted = (
        {"head_dim": Q8_BLOCK, "widen": draws.get("widen", (1,))[-1]} if options.get("cache_type") == "q8_0" else {}
    )
    if options.keys() & needed.keys():
        wanted["index_topk"] = NEVER_CROSSED
    return {name: value for name, value in wanted.items() if name in draws}


class _EitherFormat:
    """A long-tail name with no format. It is the default one's model, until it is saved in the other."""

    def __init__(self, arch: str, settings: Mapping[str, Any], build: Build | None) -> None:
        self.arch, self._default = in_long_tail(arch, None, build)
        self._settings, self._build = settings, build

    def __getattr__(self, name: str) -> Any:
        return getattr(self._in(self._default), name)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        self._in(format_of(Path(path))).save(path, dtype=dtype)

    def _in(self, model_format: str) -> AnyModel:
        return build_model(self.arch, {**self._settings, "format": model_format}, self._build)


@functools.lru_cache(maxsize=32)
def _long_tail(arch: str, frozen: str, build: Build | None) -> AnyModel:
    settings = json.loads(frozen)
    if "format" not in settings:
        return _EitherFormat(arch, settings, build)
    if (model_format := settings.pop("format")) not in tuple(LIBRARIES):
        raise ModelError(unknown("format", model_format, LIBRARIES))
    return long_tail.named(*in_long_tail(arch, model_format, build), settings.pop("seed", 0), settings, build)


@functools.lru_cache(maxsize=8)
def _like(path: Path, modified: int, frozen: str, build: Build | None) -> AnyModel:
    settings = json.loads(frozen)
    return long_tail.like(path, settings.pop("seed", 0), settings, build)


@functools.lru_cache(maxsize=1)
def _opened(path: Path, modified: int, build: Build | None) -> AnyModel:
    arch = None
    with contextlib.suppress(ModelError, OSError):  # the engine has its own words for a file that it cannot read
        arch = read_config(path)["model_type"] if path.is_dir() else read_gguf_header(path).arch
    if arch is None or exact_name(arch):
        try:  # if this fails, it may be a variant that only its own library computes
            return Model.load(path)
        except ModelError:
            if arch is None or not (is_promoted(arch) or (build and not path.is_dir())):
                raise
    return HfFolder(path) if path.is_dir() else GgufFile(path, build)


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
