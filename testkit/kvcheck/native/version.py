"""Naming a build without loading it. No call of `llama.h` tells builds apart, so the files around the library must."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from kvcheck.native.build import cmake_sources

_FIRST_BUILD = 5000
"""A build's number counts git commits, so a shallow clone or a packager's recipe gives one that is far too low."""


def build_version(library: Path) -> str:
    """The build number; else llama-cpp-python's version; else the commit; else a digest of the library."""
    return next(_clues(library))


def _clues(library: Path) -> Iterator[str]:
    folders = library.parents[:3]
    for record in (path for folder in folders for path in folder.glob("conda-meta/llama.cpp-*.json")):
        # Else the library was built inside the environment, and is not the one that conda installed.
        if library.relative_to(record.parents[1]).as_posix() in _text(record):
            yield record.name.split("-")[1]
    places = [folder / place for folder in folders[:2] for place in ("cmake/llama", "lib/cmake/llama", ".")]
    cmake = "".join(_text(place / "llama-config.cmake") for place in places)
    numbers = re.findall(r"LLAMA_BUILD_NUMBER\s+(\d+)", cmake) + re.findall(r"\.0\.0\.(\d+)", library.resolve().name)
    yield from (number for number in numbers if int(number) >= _FIRST_BUILD)
    for record in (path for folder in folders for path in folder.glob("llama_cpp_python-*.dist-info")):
        yield f"llama-cpp-python-{record.stem.split('-')[1]}"
    yield from (f"commit-{commit}" for commit in re.findall(r"LLAMA_BUILD_COMMIT\s+([0-9a-f]{7,})", cmake))
    # A source archive has no git history, but one of a tag or a commit unpacks into a folder that is named for it.
    for folder in (*folders, *(Path(include).parent for include in cmake_sources(library))):
        if named := re.fullmatch(r"llama\.cpp-(?:b(\d+)|([0-9a-f]{7})[0-9a-f]{33})", folder.name):
            yield named[1] or f"commit-{named[2]}"
    release = re.findall(r"LLAMA_VERSION\s+([1-9][\w.-]*)", cmake)
    yield "-".join([*release[:1], "sha256", hashlib.sha256(library.read_bytes()).hexdigest()[:8]])


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
