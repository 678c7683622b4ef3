"""What `offload=lmcache` changes in the `vllm` target. LMCache is imported only once it is chosen."""

import importlib
import importlib.metadata
from dataclasses import replace
from types import ModuleType
from typing import Any

from kvcheck import Features, Server, Unsupported, UsageError
from kvcheck.ext import Options
from kvcheck.targets.lmcache import release
from kvcheck.targets.lmcache.options import cache_arguments, chunk_size, engine_arguments, fitted, menu_for
from kvcheck.targets.lmcache.promises import CachePromises
from kvcheck.targets.vllm.options import Menu
from kvengine.ext import MemorySpec

__all__ = ["engine_arguments", "fitted"]

SETUP = """\
def start():
    config = {config}
    machine = Machine(**{machine})
    cache = Cache(**{cache})
    return Deployment(config, machine, Habits(**{habits}), cache)
"""
_TIERS = (
    {"enable_prefix_caching": True, "n_spare_blocks": 0, "transfer_delay": 2},
    {"idles": False, "n_spare_blocks": 0, "transfer_delay": 5},
    {"lmcache_disk": "fs", "lmcache_store_policy": "skip_l1"},
)


def menu(memory: MemorySpec) -> Menu:
    return menu_for(memory) if release.is_installed() else {}


def is_chosen(options: Options) -> bool:
    if options["offload"] != "lmcache":
        return False
    if options.get("connector"):
        raise UsageError("offload=lmcache brings its own connector, so set only one of the two")
    release.load()
    return True


def features(plain: Features, memory: MemorySpec, options: Options) -> Features:
    """vLLM's own promises are for its own target, and LMCache's reset spares the disk."""
    loses_loads = options["restart"] in ("server", "server-briefly") and options["kv_load_failure_policy"] == "fail"
    return replace(
        plain,
        pool=0 if loses_loads else None,
        actions=() if options["lmcache_disk"] else plain.actions,
        edges=(*plain.edges, min(chunk_size(options, memory), options["n_ctx"])),
        events=("hits", "preemptions", "restores", "failed transfers", "evictions", "restarts"),
        promises=[*CachePromises(memory, options)],
        levers={"n_offloaded": (1024,), "offload_prompt_only": (False,)},
        tiers=[{"offload": "lmcache", **tier} for tier in _TIERS],
        untried=(),
    )


def machine_arguments(options: Options) -> dict[str, Any]:
    return {"own_half": True, "layout": options["kv_layout"].upper()}


def start(memory: MemorySpec, options: Options, machine: Any, habits: Any) -> Server:
    from kvcheck.targets.lmcache.deployment import Cache, Deployment

    config = engine_arguments(options, memory)
    if config["cache"]["block_size"] == 1:
        raise Unsupported("the model's chunked attention would need blocks of one token")
    return Deployment(config, machine, habits, Cache(**cache_arguments(options, memory)))


def parts(memory: MemorySpec, options: Options) -> dict[str, dict[str, Any]]:
    """Those that `SETUP` has beyond the engine's."""
    return {"cache": cache_arguments(options, memory)}


def quoted() -> list[ModuleType]:
    return [importlib.import_module(f"{__package__}.{name}") for name in ("quiet", "process", "wire", "deployment")]


def named() -> str:
    return f"LMCache {importlib.metadata.version('lmcache')}"
