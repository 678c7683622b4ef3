"""The pytest plugin. It imports nothing heavy until a fixture is used."""

import contextlib
from collections.abc import Callable, Iterator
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

    With `format="hf"` it is a Hugging Face folder. It takes `says=`, `vision=True`, `adapter=` with True or a seed,
    and `like=` with `keep_tokenizer=True`, as `kvcheck make` does. Tests share it, so they must not change it.
    """
    paths: dict[str, Path] = {}

    def make(
        arch: str | None = None,
        seed: int = 0,
        *,
        format: str = "gguf",
        dtype: str = "f32",
        says: str | None = None,
        vision: bool = False,
        adapter: bool | int = False,
        keep_tokenizer: bool = False,
        **hparams: Any,
    ) -> Path:
        if format not in ("gguf", "hf"):
            raise kvcheck.UsageError(f"the format must be 'gguf' or 'hf', not {format!r}")
        from kvcheck.fixtures.fixture import Fixture

        fixture = Fixture(
            arch=arch,
            settings=dict(sorted({"seed": seed, **hparams}.items())),
            dtype=dtype,
            says=says,
            vision=vision,
            adapter=(0 if adapter else None) if isinstance(adapter, bool) else adapter,
            keep_tokenizer=keep_tokenizer,
        )
        if (key := f"{fixture} {format}") not in paths:
            path = tmp_path_factory.mktemp("tiny-model") / f"{arch or 'model'}{'.gguf' if format == 'gguf' else ''}"
            fixture.write(path)
            paths[key] = path
        return paths[key]

    return make


@pytest.fixture
def llama_server(tiny_model_path: Callable[..., Path], pytestconfig: pytest.Config) -> Iterator[Callable[..., str]]:
    """A factory: `llama_server(arch="llama", *flags, **options)` starts llama-server, and returns its URL.

    The options are those of `tiny_model_path`. A path may stand for `arch`. The server ends with the test.
    """
    from kvcheck.tiny_server import start_llama_server

    with contextlib.ExitStack() as servers:

        def start(arch: str | Path = "llama", *flags: object, **options: Any) -> str:
            model = arch if isinstance(arch, Path) else tiny_model_path(arch, **options)
            server = start_llama_server(model, [*map(str, flags)], pytestconfig.getoption("kvcheck_lib"))
            return servers.enter_context(contextlib.closing(server)).url

        yield start
