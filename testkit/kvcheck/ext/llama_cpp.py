"""For a target that runs a llama.cpp build. kvcheck needs builds itself, to complete long-tail models."""

from kvcheck.cases.image import EMBEDDING_IN_C
from kvcheck.models.gguf.model import GgufFile
from kvcheck.models.long_tail import installed
from kvcheck.models.sizes import NEVER_CROSSED
from kvcheck.native.binding import Library, header_code, read_header
from kvcheck.native.build import Build, find_build
from kvcheck.native.version import build_version
from kvcheck.oracle.replay_plan import MOST_FILLERS

__all__ = [
    "EMBEDDING_IN_C",
    "MOST_FILLERS",
    "NEVER_CROSSED",
    "Build",
    "GgufFile",
    "Library",
    "build_version",
    "find_build",
    "header_code",
    "installed",
    "read_header",
]
