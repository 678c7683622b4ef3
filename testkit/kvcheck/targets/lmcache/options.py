"""The options to draw for LMCache, and what each becomes. It shares some with vLLM's own offloading."""

import math
from typing import Any

from kvcheck.ext import Options
from kvcheck.targets.vllm.options import (
    Menu,
    config_arguments,
    has_draft_layer,
    layers_of,
    transfer_arguments,
    wider_kind,
)
from kvengine.ext import MemorySpec

MENU: Menu = {
    "lmcache_eviction": ("lru", "lru", "lru", "arc", "arc", "arc", "noop", "noop", "isolatedlru"),
    "lmcache_disk": (None, None, "fs", "fs_native"),
    "n_on_disk": (1024, 4, 16),
    "lmcache_store_policy": ("default", "default", "skip_l1"),
    "lmcache_prefetch_policy": ("default", "retain"),
    "lmcache_transfer_mode": ("lmcache_driven",) * 3 + ("engine_driven",),
    "lmcache_lazy_policy": ("eviction_aware", "fifo"),
    "eager_prefetch": (False, False, True),
    "kv_layout": ("lbnhc", "lbhnc"),
    "lookup_delay": (0, 0, 1, 2),
    "steps_a_second": (1, 4, 16),
    "restart": (None, None, None, None, "engine", "engine", "engine", "both", "server", "server", "server-briefly"),
    "restart_request": (1, 2, 3, 5),
    "restart_step": (0, 1, 2, 4),
}
WATERMARK = 0.8
"""The share of a tier from which it evicts."""
_POLICIES = {name.lower(): name for name in ("LRU", "ARC", "IsolatedLRU", "noop")}
_BYTES_OF_A_TOKEN = 128
"""In one layer, with `tensors.SMALL_HEADS`."""


def menu_for(memory: MemorySpec) -> Menu:
    """LMCache asks for separate object groups where a step may pass more than one block of a state's."""
    is_plain = set(layers_of(memory)) == {("full", 0)}
    return MENU if is_plain or memory.states else {**MENU, "separate_object_groups": (False, True)}


def engine_arguments(options: Options, memory: MemorySpec) -> dict[str, Any]:
    """For `configure`."""
    extra = {
        "mp_transfer_mode": options["lmcache_transfer_mode"],
        "save_decode_cache": not options.get("offload_prompt_only", True),
        "eager_prefetch": options["eager_prefetch"],
        "lazy_offload": is_lazy(options),
        "lazy_offload_policy": options["lmcache_lazy_policy"].upper(),
        "lazy_offload_threshold": 1,
    }
    transfer = transfer_arguments(options, "LMCacheMPConnector", {f"lmcache.mp.{k}": v for k, v in extra.items()})
    transfer["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_mp_connector"
    return config_arguments({**options, "offload": None}, memory) | {"kv_transfer": transfer}


def fitted(options: Options, memory: MemorySpec) -> Options:
    """With values that LMCache takes.

    A window that is shorter than a chunk must be whole blocks [v1/kv_layer_groups.py].
    A block has two tokens at least. No backend has less, and LMCache counts on it when a whole prompt is a hit.
    """
    scale = 2 if wider_kind(options) else 1
    block_size, windows = max(options["block_size"], 2), [each.size for each in memory.windows if not each.chunked]
    if min(windows, default=math.inf) < block_size * scale * options.get("blocks_per_chunk", 1):
        block_size = max(math.gcd(block_size * scale, *windows) // scale, 2)
    changes = {"block_size": block_size}
    if memory.states:  # it asks that states are cached, and that a step has room for a block
        n_drafted = options["n_seq_max"] * options["n_draft"] if options["draft"] else 0
        changes |= {"enable_prefix_caching": True, "n_batch": max(options["n_batch"], block_size * scale + n_drafted)}
    return {**options, **changes}


def is_lazy(options: Options) -> bool:
    return bool(options.get("lazy_offload") and options["enable_prefix_caching"])


def chunk_size(options: Options, memory: MemorySpec) -> int:
    """A multiple of every group's block."""
    block_size = engine_arguments(options, memory)["cache"]["block_size"] * (2 if wider_kind(options) else 1)
    return int(block_size * options.get("blocks_per_chunk", 1))


def cache_arguments(options: Options, memory: MemorySpec) -> dict[str, Any]:
    """For `Cache`."""
    n_layers, chunk = len(layers_of(memory)) + has_draft_layer(options), chunk_size(options, memory)
    chunk_gb = n_layers * chunk * _BYTES_OF_A_TOKEN * (2 if wider_kind(options) else 1) / 2**30
    policy = _POLICIES[options["lmcache_eviction"]]
    arguments = [
        f"--chunk-size={chunk}",
        f"--l1-size-gb={options['n_offloaded'] * chunk_gb}",
        f"--l1-align-bytes={math.gcd(4096, chunk * _BYTES_OF_A_TOKEN)}",
        "--no-l1-use-lazy",
        f"--eviction-policy={policy}",
        f"--eviction-trigger-watermark={WATERMARK}",
        f"--supported-transfer-mode={options['lmcache_transfer_mode']}",
        "--disable-observability",
    ]
    if memory.states or options.get("separate_object_groups"):
        arguments.append("--separate-object-groups")
    disk = options["lmcache_disk"] and {"type": options["lmcache_disk"]}
    if disk:
        arguments.append(f"--l2-store-policy={options['lmcache_store_policy']}")
        arguments.append(f"--l2-prefetch-policy={options['lmcache_prefetch_policy']}")
    if options["lmcache_disk"] == "fs_native":  # the other has no bound
        disk |= {"num_workers": 1, "num_read_workers": 1, "max_capacity_gb": options["n_on_disk"] * chunk_gb}
        disk["eviction"] = {"eviction_policy": policy, "trigger_watermark": WATERMARK}
    names = ("lookup_delay", "steps_a_second", "restart", "restart_request", "restart_step")
    return {"arguments": arguments, "disk": disk, **{name: options[name] for name in names}}
