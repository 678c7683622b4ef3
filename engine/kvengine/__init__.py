"""A small language-model engine with real caches: the usage API. To extend it, see `kvengine.ext`."""

from kvengine._backends.base import Traffic
from kvengine._batch import Batch, Patch
from kvengine._compare import Difference, first_difference
from kvengine._context import Blueprint, Context
from kvengine._errors import (
    Aborted,
    BackendError,
    BadState,
    EngineError,
    HistoryLost,
    InvalidArgument,
    MemoryFull,
    ModelError,
    OptionError,
    Refused,
)
from kvengine._graph.plan import Plan, PlanNode, PlanSplit
from kvengine._memory.blob import DeviceState
from kvengine._memory.memory import Memory
from kvengine._model import Model
from kvengine._options import CACHE_TYPES, MemoryOptions

__all__ = [
    "CACHE_TYPES",
    "Aborted",
    "BackendError",
    "BadState",
    "Batch",
    "Blueprint",
    "Context",
    "DeviceState",
    "Difference",
    "EngineError",
    "HistoryLost",
    "InvalidArgument",
    "Memory",
    "MemoryFull",
    "MemoryOptions",
    "Model",
    "ModelError",
    "OptionError",
    "Patch",
    "Plan",
    "PlanNode",
    "PlanSplit",
    "Refused",
    "Traffic",
    "first_difference",
]
