"""Finding a build's library and its header."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvcheck.errors import UsageError

_LIBRARIES = ("libllama.so", "libllama.dylib", "llama.dll", "libllama.dll")
_LIBRARY_FOLDERS = ("lib", "lib64", "bin", ".", "build/bin", "bin/Release", "build/bin/Release", "Library/bin")
_HEADER_FOLDERS = ("include", "Library/include", ".", "../include", "../../include")
_HOW_TO_GET = (
    "Get one with `micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'`, or build llama.cpp with "
    "-DBUILD_SHARED_LIBS=ON, and pass --lib DIR"
)


@dataclass(frozen=True)
class Build:
    library: Path
    header: Path


def find_build(lib: str | None = None) -> Build:
    """Under `lib`: an install prefix, a source tree, a build folder or the library itself.

    Without it: under $KVCHECK_LLAMA_CPP, beside `llama-cli` on PATH, or in the active conda environment.
    """
    lib = lib or os.environ.get("KVCHECK_LLAMA_CPP")
    if lib:
        return _under(Path(lib).expanduser().resolve())
    program = shutil.which("llama-cli")
    places = [Path(program).resolve().parent.parent] if program else []
    places += [Path(prefix) for prefix in [os.environ.get("CONDA_PREFIX")] if prefix]
    for place in places:
        if _library_under(place):
            return _under(place)
    raise UsageError(f"llama.cpp was found neither beside llama-cli on PATH nor in a conda environment. {_HOW_TO_GET}")


def _under(place: Path) -> Build:
    if not place.exists():
        raise UsageError(f"{place} does not exist. {_HOW_TO_GET}")
    library, root = (place, place.parent) if place.is_file() else (_library_under(place), place)
    if library is None:
        raise UsageError(f"{place} holds no shared llama library. {_HOW_TO_GET}")
    header = _first(root / folder / "llama.h" for folder in (*_cmake_sources(library), *_HEADER_FOLDERS))
    if header is None:
        raise UsageError(f"{library} has no llama.h beside it; the binding is made from the build's own header")
    return Build(library, header.resolve())


def _cmake_sources(library: Path) -> list[str]:
    """A build folder can be anywhere, but its CMake cache says where the sources are."""
    cache = _first(folder / "CMakeCache.txt" for folder in library.parents[:3])
    lines = cache.read_text(encoding="utf-8", errors="replace").splitlines() if cache else []
    return [line.partition("=")[2] + "/include" for line in lines if line.startswith("llama.cpp_SOURCE_DIR:")]


def _library_under(place: Path) -> Path | None:
    return _first(place / folder / name for folder in _LIBRARY_FOLDERS for name in _LIBRARIES)


def _first(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)
