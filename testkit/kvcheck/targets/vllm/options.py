"""The options to draw, and what each becomes. Those of vLLM's own keep their names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvcheck.ext import Options
from kvengine.ext import MemorySpec

Menu = Mapping[str, Sequence[Any]]


def _mostly(*usual: Any, far: Sequence[Any] = (), weight: int = 4) -> tuple[Any, ...]:
    return (*usual * weight, *far)


def _opt_in(default: Any, *others: Any) -> tuple[Any, ...]:
    """One case in four leaves the default."""
    return (default,) * 3 * len(others) + others


_MACHINE: Menu = {
    "n_ctx": _mostly(32, 17, 24, 33, 48, 64, 64, 96, far=(16, 127, 256, 1025), weight=5),
    "n_seq_max": _mostly(8, 8, 16, 16, 4, 3, 2, far=(1, 1, 17, 64)),
    "n_batch": _mostly(64, 64, 128, 32, 17, 16, 8, 5, far=(1, 4, 255, 2048)),
    "block_size": _mostly(4, 4, 2, 8, 16, 16, far=(1, 3, 32, 32, 64)),  # real attention takes multiples of 16
    "n_spare_blocks": _mostly(16, 32, 8, 4, 2, 0, far=(1, 64, 1023)),
    "max_loras": (2, 1),
    "image_size": (6, 2, 17),
    "draft": (None, None, None, "ngram", "eagle", "draft_model"),
    "n_draft": _mostly(1, 2, 3, far=(7, 8)),
    "dynamic_drafts": _opt_in(False, True),
}
_HABITS: Menu = {"idles": (True, False), "stop_token": (False, True), "reset_running_requests": (False, True)}
_CACHE: Menu = {
    "enable_prefix_caching": _mostly(True, far=(False,), weight=11),
    "prefix_caching_hash_algo": _mostly("sha256", far=("sha256_cbor",), weight=11),
}
_SCHEDULER: Menu = {
    "async_scheduling": (True, True, False),
    "async_scheduling_depth": _opt_in(2, 3, 4),
    "policy": ("fcfs", "fcfs", "priority"),
    "enable_chunked_prefill": _mostly(True, far=(False,), weight=7),
    "max_num_scheduled_tokens": _opt_in(None, 4, 7),
    "max_num_active_seqs": _opt_in(None, 1, 2),
    "long_prefill_token_threshold": _opt_in(0, 1, 3, 4, 8),
    "long_prefill_token_threshold_adaptive": _opt_in(False, True),
    "scheduler_reserve_full_isl": (True, True, False),
    "watermark": _opt_in(0.0, 0.1, 0.5),
    "prefill_schedule_interval": _opt_in(1, 2, 3),
    "cache_aware_admission_window": _opt_in(0, 2, 8),
    "cache_aware_admission_threshold": (0.5, 0.0),
    "encoder_cache_size": _opt_in(None, 1, 8),
    "max_num_inflight_kv_loads": _opt_in(None, 1, 2),
    "max_async_kv_loads_per_step": _opt_in(None, 1),
}
_OFFLOAD: Menu = {
    "offload": (None, None, None, "native", "native", "simple"),
    "connector": (None,),
    "connector_config": (None,),
    "n_offloaded": _mostly(64, 64, 4, 8, 16, far=(2, 1024)),
    "transfer_delay": (0, 1, 2, 5),
    "transfers_in_order": _opt_in(True, False),
    "transfer_fails_one_in": _opt_in(0, 4),
    "kv_load_failure_policy": ("fail", "recompute", "recompute"),
}
_NATIVE: Menu = {
    "blocks_per_chunk": (1, 1, 1, 2, 3),
    "offload_prompt_only": (True, False),
    "eviction_policy": ("lru", "arc"),
    "store_threshold": _opt_in(0, 2),
    "max_tracker_size": _opt_in(64_000, 4),
    "access_mode": _mostly("readwrite", far=("read", "write"), weight=22),
    "sync_load_budget_bytes": _opt_in(0, 2**16, 2**30),
}
CONNECTORS = {"native": "OffloadingConnector", "simple": "SimpleCPUOffloadConnector"}
OFFLOAD_KEYS = (*_NATIVE, "lazy_offload")
NOT_FOR_LMCACHE = (
    *("connector", "connector_config", "transfers_in_order", "transfer_fails_one_in"),
    *(name for name in _NATIVE if name not in ("blocks_per_chunk", "offload_prompt_only")),
)
_SCHEDULER_FIELDS = (*_SCHEDULER, "disable_chunked_mm_input", "disable_hybrid_kv_cache_manager")
NEEDS = {
    **{name: name for name in (*_CACHE, *_SCHEDULER_FIELDS, *OFFLOAD_KEYS, "enable_mamba_shared_prefix_checkpoint")},
    "retention_blocks": "prefix_cache_retention_interval",
    "matches_per_block": "prefix_match_unit",
    "dynamic_drafts": "num_speculative_tokens_per_batch_size",
    "transfer_fails_one_in": "failed_recving",
}
"""For each option that a release may lack, vLLM's name for it."""


def layers_of(memory: MemorySpec) -> list[tuple[str, int]]:
    """The kind and the window of each layer that has a cache of its own."""
    windows = [spec.window for spec in memory.attention if spec.source is None]
    layers = [("full", 0) if w is None else ("chunked" if w.chunked else "window", w.size) for w in windows]
    return layers + [("state", 0)] * len({state.layer for state in memory.states})


def menu_for(memory: MemorySpec) -> Menu:
    kinds = dict.fromkeys(kind for kind, _ in layers_of(memory))
    menu = {**_MACHINE, **_HABITS, **_CACHE, **_SCHEDULER, **_OFFLOAD, **_NATIVE, "lazy_offload": (False, False, True)}
    if "window" in kinds or "state" in kinds:
        menu["retention_blocks"] = (0, 0, None, 1, 2)
    if kinds.keys() - {"full"} and "chunked" not in kinds:  # its manager asserts that all blocks are of one size
        menu["wider"] = _opt_in(None, *(kind for kind in kinds if kind != "state"), "draft")
    if "full" not in kinds:  # the simple connector asserts that some layer is, as it starts
        menu["offload"] = tuple(each for each in menu["offload"] if each != "simple")
    if "state" in kinds:
        menu["drafts_span_blocks"] = _opt_in(False, True)
        menu["matches_per_block"] = (1, 1, 2, 4)
        menu["enable_mamba_shared_prefix_checkpoint"] = (False, True)
    else:
        menu["disable_chunked_mm_input"] = _opt_in(False, True)
        menu["disable_hybrid_kv_cache_manager"] = _opt_in(False, True) if len(kinds) > 1 else (False,)
    return menu


def config_arguments(options: Options, memory: MemorySpec) -> dict[str, Any]:
    """For `configure`. Where vLLM would refuse two values together, one gives way."""
    arguments = {"max_model_len": options["n_ctx"], "max_loras": n_adapters(options)}
    arguments |= {"has_states": bool(memory.states), "cache": _cache(options, memory), "scheduler": _scheduler(options)}
    if n := _n_drafts(options):
        by_batch = {"num_speculative_tokens_per_batch_size": [(1, 1, n), (2, 2, n // 2), (3, 2**16, 0)]}
        drafts = {"method": options["draft"], "num_speculative_tokens": n}
        arguments["speculative"] = drafts | by_batch if options.get("dynamic_drafts") else drafts
    if options["offload"] and options["enable_prefix_caching"]:
        extra = _given(options, _NATIVE if options["offload"] == "native" else ["lazy_offload"])
        arguments["kv_transfer"] = transfer_arguments(options, CONNECTORS[options["offload"]], extra)
    return arguments


def transfer_arguments(options: Options, connector: str, extra: dict[str, Any]) -> dict[str, Any]:
    return {
        "kv_connector": connector,
        "kv_role": "kv_both",
        "kv_load_failure_policy": options["kv_load_failure_policy"],
        "kv_connector_extra_config": extra,
    }


def _given(options: Options, names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _cache(options: Options, memory: MemorySpec) -> dict[str, Any]:
    block_size, caches = options["block_size"], options["enable_prefix_caching"]
    # Chunked attention asserts that its chunks are whole blocks [attention/backends/utils.py].
    block_size = math.gcd(block_size, *(window.size for window in memory.windows if window.chunked))
    cache = _given(options, [*_CACHE, "enable_mamba_shared_prefix_checkpoint"]) | {"block_size": block_size}
    if caches and "retention_blocks" in options and not options.get("disable_hybrid_kv_cache_manager"):
        n, longest = options["retention_blocks"], block_size * (2 if wider_kind(options) else 1)
        per_chunk = options.get("blocks_per_chunk", 1) if options["offload"] == "native" else 1
        cache["prefix_cache_retention_interval"] = n and n * longest * per_chunk
    if memory.states:
        cache["mamba_block_size"] = block_size if caches else options["n_ctx"]
        if caches and memory.attention and (n := options.get("matches_per_block", 1)) > 1 and not block_size % n:
            cache["prefix_match_unit"] = block_size // n
    return cache


def _scheduler(options: Options) -> dict[str, Any]:
    scheduler = _given(options, _SCHEDULER_FIELDS)
    if scheduler["async_scheduling"]:  # as by default: on, unless the release cannot have it with the rest
        scheduler["async_scheduling"] = None
    n_seq_max, n_ctx = options["n_seq_max"], options["n_ctx"]
    fewest = 2 + n if (n := _n_drafts(options)) else 1
    if not options["enable_chunked_prefill"]:
        fewest += n_ctx
        scheduler |= dict.fromkeys(scheduler.keys() & {"encoder_cache_size", "max_num_scheduled_tokens"})
    if options.get("disable_chunked_mm_input"):
        fewest = max(fewest, options["image_size"])
    n_batch = max(options["n_batch"], n_seq_max, fewest)
    bounds = {
        "max_num_scheduled_tokens": n_batch,
        "max_num_active_seqs": n_seq_max,
        "long_prefill_token_threshold": n_ctx,
    }
    scheduler |= {name: min(scheduler[name], most) for name, most in bounds.items() if scheduler.get(name)}
    return scheduler | {"max_num_seqs": n_seq_max, "max_num_batched_tokens": n_batch}


def _n_drafts(options: Options) -> int:
    """Real models with states have blocks far longer than their drafts, so to have more is an option of its own."""
    most = options["n_draft"] if options.get("drafts_span_blocks", True) else options["block_size"] - 1
    return int(min(options["n_draft"], most)) if options["draft"] else 0


def n_adapters(options: Options) -> int:
    """vLLM takes adapters only if a batch has room for the drafts of every request [../config/lora.py]."""
    n_needed = options["n_seq_max"] * (1 + _n_drafts(options))
    return options["max_loras"] if _scheduler(options)["max_num_batched_tokens"] >= n_needed else 0


def has_draft_layer(options: Options) -> bool:
    return bool(_n_drafts(options)) and options["draft"] != "ngram"


def wider_kind(options: Options) -> str | None:
    return None if options.get("wider") == "draft" and not has_draft_layer(options) else options.get("wider")


def habits(options: Options) -> dict[str, Any]:
    return {name: options[name] for name in _HABITS}
