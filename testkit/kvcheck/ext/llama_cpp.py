"""For a target that runs a llama.cpp build. kvcheck needs builds itself, to complete long-tail models."""

from kvcheck.cases.cache_types import FINE, coarser, is_quantised
from kvcheck.cases.case import SPLIT_MODES
from kvcheck.cases.image import EMBEDDING_IN_C
from kvcheck.models.gguf.model import GgufFile
from kvcheck.models.long_tail import installed
from kvcheck.models.sizes import NEVER_CROSSED
from kvcheck.native.binding import Library, header_code, read_header
from kvcheck.native.build import Build, find_build
from kvcheck.native.devices import Device, devices_in, switches_in
from kvcheck.native.version import build_version
from kvcheck.oracle.replay_plan import MOST_FILLERS

__all__ = [
    "EMBEDDING_IN_C",
    "FINE",
    "MOST_FILLERS",
    "NEVER_CROSSED",
    "SPLIT_MODES",
    "Build",
    "Device",
    "GgufFile",
    "Library",
    "build_version",
    "coarser",
    "devices_in",
    "find_build",
    "header_code",
    "installed",
    "is_quantised",
    "read_header",
    "switches_in",
]
