"""The options to draw, and the arguments that they become. They are the stand-in's, so that a case runs on both."""

from collections.abc import Mapping
from typing import Any

from kvcheck.ext import Options
from kvcheck.targets.vllm import options as stand_in
from kvengine.ext import MemorySpec

_ONLY_THE_STAND_INS = {
    "max_loras": 0,
    "connector": None,
    "connector_config": None,
    "stop_token": False,
    "wider": None,
    "transfer_delay": 0,
    "transfers_in_order": True,
    "transfer_fails_one_in": 0,
}
"""With the values that they have in effect here."""
_INSTEAD: stand_in.Menu = {
    "n_ctx": (32, 48, 64, 64, 65, 96, 128),
    "block_size": (16, 16, 16, 32),  # attention backends take multiples of 16
    "n_batch": (64, 64, 128, 48, 32, 32, 17, 16),
    "n_draft": (1, 2, 3, 1, 2, 3, 7),
    "takes_images": (False, False, False, True),  # only self-replay can judge those
}


def menu_for(memory: MemorySpec) -> stand_in.Menu:
    menu = {**stand_in.menu_for(memory), **_INSTEAD}
    if memory.states:  # 0.36.0 refuses the others
        menu["retention_blocks"] = (0, 0, None)
    if not memory.attention:  # vLLM's Mamba-2 takes no EAGLE head
        menu["draft"] = tuple(each for each in menu["draft"] if each != "eagle")
    return {name: values for name, values in menu.items() if name not in _ONLY_THE_STAND_INS}


def in_effect(options: Options) -> Options:
    return {**_ONLY_THE_STAND_INS, **options}


def engine_arguments(options: Options, memory: MemorySpec, folders: Mapping[str, str]) -> dict[str, Any]:
    """For `EngineArgs`. `folders` has that of the model, and of any draft."""
    parts = stand_in.config_arguments(in_effect(options), memory)
    arguments: dict[str, Any] = {"model": folders["model"], "dtype": "float32", "skip_tokenizer_init": True}
    arguments["enforce_eager"] = True
    arguments |= {"max_model_len": parts["max_model_len"], **parts["cache"], **parts["scheduler"]}
    arguments["gpu_memory_utilization"] = 0.1  # so that workers can share a card
    if memory.states:  # a scan then has several chunks, and the interpreter is spared those of 256 tokens
        arguments["hf_overrides"] = {"chunk_size": 32, "mamba_chunk_size": 32}
    if options["takes_images"]:
        arguments["skip_mm_profiling"] = True
    arguments["block_size"] = options["block_size"]
    arguments["scheduling_policy"] = arguments.pop("policy")
    if not options["enable_prefix_caching"] or memory.attention:  # vLLM then sets it
        arguments.pop("mamba_block_size", None)
    if drafts := parts.get("speculative"):
        arguments["speculative_config"] = drafts | ({"model": folders["draft"]} if "draft" in folders else {})
        if drafts["method"] == "eagle":  # its head's weights are random
            arguments["speculative_config"]["draft_load_config"] = {"load_format": "dummy"}
    if transfer := parts.get("kv_transfer"):
        arguments["kv_transfer_config"] = transfer
    return arguments
