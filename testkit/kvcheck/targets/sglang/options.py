"""The options that are drawn, and SGLang's arguments for them. Most have SGLang's own names."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvcheck import AnyModel
from kvcheck.ext import ADAPTERS, Options
from kvcheck.targets.sglang.sessions import MOST_SESSIONS
from kvengine import Model

Menu = Mapping[str, Sequence[Any]]
_FIXED = {
    "model_path": "model",
    "device": "cpu",
    "dtype": "float32",
    "grammar_backend": "none",
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "skip_tokenizer_init": True,
    "mem_fraction_static": 0.9,
    "random_seed": 0,
}
_AS_THEY_ARE = (
    "page_size",
    "enable_mixed_chunk",
    "disable_overlap_schedule",
    "radix_eviction_policy",
    "disable_hybrid_swa_memory",
)
STATES_OF_A_REQUEST = 5
"""At most: its own, those that it tracks, and its checkpoints."""
_MARGIN = 8
"""SGLang takes no prompt that comes within 6 tokens of its context's end."""


def menu_for(model: AnyModel) -> Menu:
    """Triton's interpreter is slow, so what needs it is drawn seldom."""
    spec = model.memory_spec
    menu: dict[str, Sequence[Any]] = {
        "n_ctx": (64, 48, 96),
        "n_spare_tokens": (512, 0, 0, 16, 64),
        "n_seq_max": (8, 8, 1, 2, 3),
        "n_batch": (None, None, 4, 8, 16, 32),
        "page_size": (1, 1, 2, 4, 4, 16),
        "attention_backend": (*["torch_native"] * 10, "triton", "triton_prefill"),
        "enable_mixed_chunk": (False, False, True),
        "disable_overlap_schedule": (False, False, True),
        "schedule_policy": ("fcfs", "fcfs", "lpm", "dfs-weight", "priority"),
        "radix_eviction_policy": ("lru", "lru", "lfu", "slru", "priority"),
        "tree_core": ("rust", "rust", "python"),
        "rests": (True, False),
        "sessions": ("none", "none", "none", "tree", "streaming", "radix"),
        "hicache": ("none", "none", "none", "host", "file"),
        "hicache_ratio": (4.0, 1.5),
        "hicache_write_policy": ("write_through", "write_through", "write_back", "write_through_selective"),
        "hicache_mem_layout": ("page_first_direct",) if spec.states else ("page_first_direct", "layer_first"),
        "hicache_storage_prefetch_policy": ("wait_complete", "best_effort"),
    }
    if model.arch == "gpt-oss":  # only Triton's attention has sinks
        menu["attention_backend"] = ("triton",)
    if spec.windows:
        menu["disable_hybrid_swa_memory"] = (False, False, False, True)
        menu["unmended"] = (*["nothing"] * 10, "slots", "oldest_key")
        menu["swa_eviction_interval"] = (4, 1, 16, 128)  # its own 128 is longer than most answers here
    if spec.states:
        menu["n_states"] = (40, 8, 12)
        menu["mamba_radix_cache_strategy"] = ("no_buffer",)
    if hasattr(getattr(model, "hparams", None), "n_ssm_head"):
        menu["mamba_radix_cache_strategy"] = ("extra_buffer", "extra_buffer", "extra_buffer_lazy", "no_buffer")
        menu["mamba_chunk_size"] = (16, 16, 32, 128)
        menu["n_batch"] = (None, None, 16, 32)  # each pass takes the interpreter most of a second
    if isinstance(model, Model) and not spec.states:
        menu["lora"] = (False, False, False, True)
        menu["lora_backend"] = (*["torch_native"] * 10, "triton", "csgmv")
        menu["max_device_loras"] = (4, 2, 1)
        menu["draft"] = (*["none"] * 14, "chain", "tree")
        menu["n_draft"] = (2, 1, 3)
    return menu


def settled(options: Options) -> Options:
    """With the values that others force."""
    forced: dict[str, Any] = {"draft": "none", "lora": False, **options}
    if forced.get("mamba_radix_cache_strategy") == "no_buffer":
        forced |= {"page_size": 1, "disable_overlap_schedule": True}
    if forced.get("mamba_radix_cache_strategy") == "extra_buffer_lazy":
        forced["disable_overlap_schedule"] = False
    if forced["draft"] != "none":
        forced |= {"attention_backend": "triton", "enable_mixed_chunk": False, "lora": False}
    return forced | {"n_batch": forced["n_batch"] and in_pages(forced["n_batch"], forced)}


def in_pages(n_tokens: int, options: Options) -> int:
    """Rounded up."""
    return int(n_tokens + -n_tokens % options["page_size"])


def room_for(n_tokens: int, options: Options) -> int:
    """What a request of that length may take of the pool, at most."""
    n_drafted = 0 if options["draft"] == "none" else 4 * in_pages(options["n_draft"] + options["page_size"], options)
    return in_pages(n_tokens + _MARGIN + n_drafted, options) + 2 * int(options["page_size"])


def _n_idle(options: Options) -> int:
    """Between its turns, a streaming session keeps all that a running request has."""
    return MOST_SESSIONS if options["sessions"] == "streaming" else 0


def pool_of(options: Options) -> int:
    return (1 + _n_idle(options)) * room_for(options["n_ctx"], options) + in_pages(options["n_spare_tokens"], options)


def server_arguments(options: Options) -> dict[str, Any]:
    """Those of `SglangServer`. Its paths are those that `files.py` writes."""
    arguments = {
        **_FIXED,
        **{name: options[name] for name in _AS_THEY_ARE if name in options},
        "context_length": room_for(options["n_ctx"], options),
        "max_total_tokens": pool_of(options),
        "max_running_requests": options["n_seq_max"] + _n_idle(options),
        "chunked_prefill_size": options["n_batch"] or -1,
        "enable_streaming_session": options["sessions"] == "streaming",
        "enable_session_radix_cache": options["sessions"] == "radix",
        **_scheduling(options),
        **_attention(options),
        **_states(options),
        **_tiers(options),
        **_adapters(options),
        **_drafts(options),
    }
    environment = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": options["tree_core"]}
    if "swa_eviction_interval" in options:
        arguments["swa_full_tokens_ratio"] = 1.0
        environment["SGLANG_SWA_EVICTION_INTERVAL"] = str(options["swa_eviction_interval"])
    return {
        "arguments": arguments,
        "environment": environment,
        "sessions": options["sessions"],
        "rests": options["rests"],
        "unmended": options.get("unmended"),
    }


def _scheduling(options: Options) -> dict[str, Any]:
    if options["schedule_policy"] != "priority":
        return {"schedule_policy": options["schedule_policy"]}
    return {
        "enable_priority_scheduling": True,
        "schedule_low_priority_values_first": True,
        "priority_scheduling_preemption_threshold": 0,
    }


def _attention(options: Options) -> dict[str, Any]:
    if options["attention_backend"] == "triton_prefill":
        return {"attention_backend": "torch_native", "prefill_attention_backend": "triton"}
    return {"attention_backend": options["attention_backend"], "triton_attention_num_kv_splits": 2}


def _states(options: Options) -> dict[str, Any]:
    if "n_states" not in options:
        return {}
    arguments = {
        "max_mamba_cache_size": options["n_states"] + STATES_OF_A_REQUEST * _n_idle(options),
        "mamba_radix_cache_strategy": options["mamba_radix_cache_strategy"],
    }
    if size := options.get("mamba_chunk_size"):
        arguments["mamba_track_interval"] = size
        arguments["json_model_override_args"] = json.dumps({"mamba_chunk_size": size})
    return arguments


def _tiers(options: Options) -> dict[str, Any]:
    if options["hicache"] == "none":
        return {}
    arguments = {name: options[name] for name in ("hicache_ratio", "hicache_write_policy", "hicache_mem_layout")}
    if options["hicache"] == "file":
        arguments["hicache_storage_backend"] = "file"
        arguments["hicache_storage_prefetch_policy"] = options["hicache_storage_prefetch_policy"]
        arguments["hicache_storage_backend_extra_config"] = json.dumps({"prefetch_threshold": options["page_size"]})
    return {"enable_hierarchical_cache": True, "hicache_io_backend": "direct", **arguments}


def _adapters(options: Options) -> dict[str, Any]:
    if not options["lora"]:
        return {}
    paths = [f"{name}=adapter-{name}" for name in ADAPTERS]
    return {"lora_paths": paths, **{name: options[name] for name in ("lora_backend", "max_device_loras")}}


def _drafts(options: Options) -> dict[str, Any]:
    if options["draft"] == "none":
        return {}
    width = 2 if options["draft"] == "tree" else 1
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": "draft",
        "speculative_num_steps": options["n_draft"],
        "speculative_eagle_topk": width,
        "speculative_num_draft_tokens": width * options["n_draft"] + 1,
    }
