"""A user's connector: finding its class, and telling who is to be its worker half."""

import importlib
import importlib.metadata
import json
from typing import Any

from kvcheck import UsageError
from kvcheck.ext import described
from kvcheck.targets.vllm import release
from kvcheck.targets.vllm.options import CONNECTORS

_BASE = "KVConnectorBase_V1"


def named(connector: object) -> type:
    release.load()  # which turns telemetry off before the connector is imported
    module, _, name = str(connector).partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
        bases = {base.__name__ for base in found.__mro__}
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"connector must be an importable module:Class. {described(error)[0]}") from None
    if _BASE not in bases:
        raise UsageError(f"{name} is not a connector: it extends no {_BASE}")
    assert isinstance(found, type)
    return found


def stand_in_for(connector: type) -> str | None:
    """The worker halves of vLLM's two offloading connectors need a card, so kvcheck has its own of those."""
    bases = {base.__name__ for base in connector.__mro__}
    stand_in = next((offload for offload, base in CONNECTORS.items() if base in bases), None)
    if stand_in is None and not has_tensors():
        version = importlib.metadata.version("vllm")
        raise UsageError(f"to run the worker half of {connector.__name__} takes vLLM 0.29.0 or later, not {version}")
    return stand_in


def has_tensors() -> bool:
    """Whether vLLM can lay out a cache's tensors without an attention backend."""
    from kvcheck.targets.vllm.asking import source

    return "def allocate_kv_cache(" in source("v1/worker/utils.py")


def can_reset(connector: type) -> bool:
    """One that inherits `reset_cache` keeps what it has, and makes no claim to drop it."""
    return any("reset_cache" in vars(base) for base in connector.__mro__ if base.__name__ != _BASE)


def extra_config(given: object) -> dict[str, Any]:
    try:
        extra = json.loads(given) if isinstance(given, str) else {} if given is None else given
    except ValueError:
        extra = given
    if not isinstance(extra, dict):
        raise UsageError(f"connector_config must be a JSON object, not {given!r}")
    return extra
