"""The pytest plugin. It imports nothing heavy until a fixture is used."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import kvcheck

if TYPE_CHECKING:
    from kvengine import Model


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kvcheck", "case files as tests")
    group.addoption("--kvcheck-target", metavar="NAME", help="collect case files, and replay each on this target")
    group.addoption("--kvcheck-with", metavar="NAME=VALUE", action="append", help="an argument of the target")
    group.addoption("--kvcheck-lib", metavar="PREFIX", help="a llama.cpp install or build folder")
    group.addoption("--kvcheck-known", metavar="FILE", help="accepted findings, whose cases are expected to fail")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not parent.config.getoption("kvcheck_target"):
        return None
    from kvcheck.cases.folders import is_case_file
    from kvcheck.collecting import CaseFile

    return CaseFile.from_parent(parent, path=file_path) if is_case_file(file_path) else None


@pytest.fixture(scope="session")
def tiny_model() -> Callable[..., "Model"]:
    """A factory: `tiny_model(arch, seed=0, **hparams)` is a cached `kvengine.Model`."""
    return kvcheck.tiny_model


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """A factory: `tiny_model_path(arch, seed=0, format="gguf", dtype="f32", **hparams)` is a cached file's path.

    With `format="hf"` it is a Hugging Face folder. Tests share it, so they must not change it.
    """
    paths: dict[tuple[Any, ...], Path] = {}

    def make(arch: str, seed: int = 0, *, format: str = "gguf", dtype: str = "f32", **hparams: Any) -> Path:
        if format not in ("gguf", "hf"):
            raise kvcheck.UsageError(f"the format must be 'gguf' or 'hf', not {format!r}")
        from kvcheck.models.building import build_model

        model = build_model(arch, {"seed": seed, **hparams})
        key = (model.arch, repr(sorted(hparams.items())), seed, format, dtype)
        if key not in paths:
            path = tmp_path_factory.mktemp("tiny-model") / (f"{model.arch}.gguf" if format == "gguf" else model.arch)
            model.save(path, dtype=dtype)
            paths[key] = path
        return paths[key]

    return make
