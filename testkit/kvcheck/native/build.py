"""Finding a build's library and its header."""

import importlib.util
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvcheck.errors import UsageError

_LIBRARIES = ("libllama.so", "libllama.dylib", "llama.dll", "libllama.dll")
_LIBRARY_FOLDERS = ("lib", "lib64", "bin", ".", "build/bin", "bin/Release", "build/bin/Release", "Library/bin")
_PYTHON_PACKAGES = ("llama_cpp/lib", "lib/python*/site-packages/llama_cpp/lib", "Lib/site-packages/llama_cpp/lib")
_HEADER_FOLDERS = (".", "include", "../include", "../../include", "../../../include")
"""Seen from the library's folder, nearest first."""
_HOW_TO_GET = (
    "Get one with `micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'`, or build llama.cpp with "
    "-DBUILD_SHARED_LIBS=ON, and pass --lib DIR"
)


@dataclass(frozen=True)
class Build:
    library: Path
    header: Path

    def ggml(self, name: str) -> Path:
        """Where to look up the functions of one of ggml's libraries.

        Outside Windows a lookup goes on into a library's dependencies. That finds the very copy that libllama uses,
        whatever its version.
        """
        is_dll = self.library.suffix == ".dll"
        return self.library.with_name(self.library.name.replace("llama", name)) if is_dll else self.library

    def program(self, name: str) -> Path | None:
        places = (folder / place / name for folder in self.library.parents[:3] for place in (".", "bin"))
        return next((path for path in places if os.access(path, os.X_OK)), None)


def default_build() -> Build | None:
    """The user's, where none was passed. One that $KVCHECK_LLAMA_CPP names, and is not there, is an error."""
    if lib := os.environ.get("KVCHECK_LLAMA_CPP"):
        return find_build(lib)
    program, package = shutil.which("llama-cli"), importlib.util.find_spec("llama_cpp")
    places = list(Path(program).resolve().parents[:2]) if program else []
    places += [Path(prefix) for prefix in [os.environ.get("CONDA_PREFIX")] if prefix]
    places += map(Path, (package and package.submodule_search_locations) or ())
    libraries = filter(None, map(_library_under, places))
    return next((Build(library, header) for library in libraries if (header := _header_of(library))), None)


def find_build(lib: str | os.PathLike[str] | None = None) -> Build:
    """Under `lib`: an install prefix, a source tree, a build folder, a Python environment or the library itself."""
    if not lib:
        if build := default_build():
            return build
        places = "beside llama-cli on PATH, in a conda environment or in llama-cpp-python"
        raise UsageError(f"llama.cpp was not found {places}, or has no llama.h there. {_HOW_TO_GET}")
    if not (place := Path(lib).expanduser().resolve()).exists():
        raise UsageError(f"{place} does not exist. {_HOW_TO_GET}")
    if (library := place if place.is_file() else _library_under(place)) is None:
        raise UsageError(f"{place} holds no shared llama library. {_HOW_TO_GET}")
    if (header := _header_of(library)) is None:
        raise UsageError(f"{library} has no llama.h beside it; the binding is made from the build's own header")
    return Build(library, header)


def _header_of(library: Path) -> Path | None:
    header = _first(library.parent / folder / "llama.h" for folder in (*cmake_sources(library), *_HEADER_FOLDERS))
    return header and header.resolve()


def cmake_sources(library: Path) -> list[str]:
    """A build folder can be anywhere, but its CMake cache says where the sources are."""
    cache = _first(folder / "CMakeCache.txt" for folder in library.parents[:3])
    lines = cache.read_text(encoding="utf-8", errors="replace").splitlines() if cache else []
    return [line.partition("=")[2] + "/include" for line in lines if line.startswith("llama.cpp_SOURCE_DIR:")]


def _library_under(place: Path) -> Path | None:
    folders = [place / folder for folder in _LIBRARY_FOLDERS]
    folders += [folder for pattern in _PYTHON_PACKAGES for folder in sorted(place.glob(pattern))]
    return _first(folder / name for folder in folders for name in _LIBRARIES)


def _first(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)
