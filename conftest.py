"""Tests that need another engine or a GPU carry a `needs` mark, and skip with a reason where it is missing.

`--require NAME` turns those skips into failures, so that CI cannot go green by losing an install step.
"""

import functools
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest_plugins = ["pytester"]

MODULES = {
    "transformers": ("transformers", "torch"),
    "mlx-lm": ("mlx_lm",),
    "cupy": ("cupy",),
    "consumers": ("openai", "peft", "PIL", "sentencepiece"),
}
PROGRAMS = {"cc": "cc", "graphviz": "dot", "chromium": "chromium", "actionlint": "actionlint"}
NEWEST = "newest-llama.cpp"
GPU = "llama.cpp-gpu"
OLDER = "older-llama.cpp"
OLDER_BUILDS = ("6191", "8646")
INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvcheck")
NEWEST_PREFIX = INSTALLED / "llama-cpp-python-0.3.38"


def pytest_addoption(parser):
    parser.addoption("--require", action="append", default=[], metavar="NAME", help="fail where NAME is missing")


def pytest_configure(config):
    names = ", ".join(
        (
            "llama.cpp",
            NEWEST,
            OLDER,
            GPU,
            "vllm",
            "sglang",
            "vllm-engine",
            "lmcache",
            "cuda",
            "hub",
            *MODULES,
            *PROGRAMS,
        )
    )
    config.addinivalue_line("markers", f"needs(*names): needs one or more of {names}")


def gpu_backends():
    import kvcheck
    from kvcheck.ext.llama_cpp import devices_in

    return [device.backend for device in devices_in(kvcheck.load_target("llama.cpp").build)]


@functools.cache
def why_missing(name):
    import kvcheck
    import kvengine.ext

    if name in MODULES:
        absent = [module for module in MODULES[name] if importlib.util.find_spec(module) is None]
        return absent and f"{absent[0]} is not installed"
    if name in PROGRAMS:
        return shutil.which(PROGRAMS[name]) is None and f"{PROGRAMS[name]} is not on PATH"
    if name == NEWEST:
        return not NEWEST_PREFIX.is_dir() and "run ci/install-newest-llama-cpp"
    if name == OLDER:
        absent = [each for each in OLDER_BUILDS if not (INSTALLED / f"llama.cpp-{each}").is_dir()]
        return absent and f"run ci/install-llama-cpp {absent[0]}"
    if name == GPU:
        return why_missing("llama.cpp") or (not gpu_backends() and "it finds no GPU; ci/vulkan brings one in software")
    if name == "hub":
        return not os.environ.get("KVCHECK_DOWNLOADS") and "set KVCHECK_DOWNLOADS=1 to download real models"
    try:
        if name == "cuda":
            kvengine.ext.get_backend("cuda")
        else:
            kvcheck.load_target(name)
    except (kvcheck.UsageError, kvengine.BackendError) as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    for name in (name for mark in item.iter_markers("needs") for name in mark.args):
        if reason := why_missing(name):
            (pytest.fail if name in item.config.getoption("--require") else pytest.skip)(f"needs {name}: {reason}")


@pytest.fixture(scope="session")
def newest_llama_cpp():
    """Its prefix. Load it only in another process: this one may hold the pinned build, whose symbols it would take."""
    return NEWEST_PREFIX


@pytest.fixture(scope="session")
def older_llama_cpp():
    """Their prefixes, by version. These too are for another process."""
    return {version: INSTALLED / f"llama.cpp-{version}" for version in OLDER_BUILDS}


@pytest.fixture(scope="session")
def gpu():
    """The backend of the first that llama.cpp finds."""
    return gpu_backends()[0]


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])
def backend(request):
    return request.param
