"""The files that an engine is made of, as far as they can be seen, to tell later whether it has changed."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvcheck.protocols.declarations import declared

Stamps = dict[str, list[int]]
"""The size of each file, and when it was last written."""


def loaded_files() -> list[str]:
    """This process's modules, but for Python's own, and its native libraries."""
    pythons = sysconfig.get_path("stdlib")
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    with contextlib.suppress(OSError):  # only Linux tells
        mapped = Path("/proc/self/maps").read_text(encoding="utf-8", errors="surrogateescape").splitlines()
        files += {line.split(maxsplit=5)[-1] for line in mapped if ".so" in line}
    return [file for file in files if isinstance(file, str) and ("-packages" in file or not file.startswith(pythons))]


def named_files(target: object, values: Iterable[Any]) -> list[str]:
    """Its build's, and those that an argument or a setting names. Of a folder, only what lies right in it."""
    places = [Path(value).expanduser() for value in values if isinstance(value, str | os.PathLike)]
    if build := declared(target).build:
        places += [*build.library.parent.glob("*llama*"), *build.library.parent.glob("*ggml*")]
        places += build.library.parent.parent.glob("bin/*llama*")
    inside = [each for place in places if os.path.isdir(place) for each in place.iterdir()]  # noqa: PTH112
    return [str(place.absolute()) for place in (*places, *inside) if os.path.isfile(place)]  # noqa: PTH113


def stamped(files: Iterable[str]) -> Stamps:
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = Path(file).stat()
            stamps[file] = [status.st_size, status.st_mtime_ns]
    return stamps


def changed(stamps: Mapping[str, list[int]]) -> list[str]:
    now = stamped(stamps)
    return [file for file in stamps if now.get(file) != stamps[file]]
