"""What the installed vLLM lacks, and what it has that the stand-in worker does not know."""

import dataclasses
import functools
import importlib
import importlib.metadata
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvcheck import Unsupported, UsageError
from kvcheck.ext import described
from kvcheck.targets.vllm.options import NEEDS, OFFLOAD_KEYS

TESTED = ("0.35.0", "0.36.0")

_CONNECTORS = ("v1/*offload/**/*.py", "distributed/**/offloading/*.py", "distributed/**/*offload*.py")
_FIELDS = {
    "SchedulerOutput": (
        """scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens finished_req_ids
        scheduled_spec_decode_tokens scheduled_encoder_inputs free_encoder_mm_hashes encoder_input_updates skip_drafts
        preempted_req_ids kv_connector_metadata has_sync_kv_loads new_block_ids_to_zero kv_cache_block_copies
        num_spec_tokens_to_schedule mamba_prefill_checkpoints""",
        """iteration_details has_pending_kv_transfers kv_connector_block_state encoder_cache_events encoder_cache_epoch
        num_common_prefix_blocks scheduled_encoder_input_stats num_invalid_spec_tokens""",
    ),
    "NewRequestData": (
        "req_id mm_features block_ids num_computed_tokens lora_request prefill_token_ids prompt_token_ids",
        "sampling_params",
    ),
    "CachedRequestData": (
        "req_ids new_block_ids num_computed_tokens resumed_req_ids num_output_tokens",
        "all_token_ids",
    ),
    "OffloadingConnectorMetadata": ("load_jobs store_jobs jobs_to_flush", "offloading_enabled"),
    "TransferJob": ("req_id src_spec dst_spec sync", ""),
    "SimpleCPUOffloadMetadata": (
        """load_event load_gpu_blocks load_cpu_blocks load_event_to_reqs store_event store_gpu_blocks store_cpu_blocks
        need_flush""",
        "",
    ),
}
"""For each class that reaches the worker: the fields that it acts on, and those that have no bearing on blocks."""


def refusal(reason: str) -> UsageError:
    version = importlib.metadata.version("vllm")
    return UsageError(f"vLLM {version} cannot be checked: {reason}. kvcheck was tested with {', '.join(TESTED)}")


def words_of_refusal(error: Exception) -> str | None:
    """If it comes of checking a configuration: its first sentence, without the values, so that like ones are one."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    is_asserted = isinstance(error, AssertionError) and "config" in (place.stem, place.parent.name)
    if not (is_asserted or isinstance(error, ValueError | NotImplementedError)):
        return None
    words = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error) or described(error)[0]  # pydantic's
    return re.sub(r"^Value error, | ?\(\d+\)", "", words).partition(". ")[0]


@functools.cache
def load() -> None:
    """Import vLLM, which takes seconds."""
    try:
        importlib.import_module("kvcheck.targets.vllm.host")
        importlib.import_module("kvcheck.targets.vllm.server")
    except (ImportError, AttributeError) as error:
        raise refusal(described(error)[0]) from None


@functools.cache
def lacking() -> tuple[str, ...]:
    """Those of our options that this release does not have."""
    load()
    from vllm import config
    from vllm.v1.outputs import KVConnectorOutput

    from kvcheck.targets.vllm.asking import parameters, source

    classes = (config.CacheConfig, config.SchedulerConfig, config.SpeculativeConfig, KVConnectorOutput)
    names = {name for each in classes for name in parameters(each)}
    for files in _CONNECTORS:  # their options are the keys of a dictionary
        names.update(key for key in OFFLOAD_KEYS if f'"{key}"' in source(files))
    return tuple(option for option, name in NEEDS.items() if name not in names)


def require_known_orders(output: Any) -> None:
    """To ignore an order of the scheduler's would be to pass what was not checked."""
    for orders in _parts(output):
        for field in _unknown_fields(orders.__class__):
            value = getattr(orders, field.name)
            if value is not field.default and not _is_empty(value):
                name = f"{type(orders).__name__}.{field.name}"
                raise Unsupported(f"the scheduler set {name}, which kvcheck's worker does not know")


def _parts(output: Any) -> Iterator[Any]:
    yield from (output, output.scheduled_cached_reqs, *output.scheduled_new_reqs)
    transfers = output.kv_connector_metadata
    if any(base.__name__ in _FIELDS for base in type(transfers).__mro__):  # others go to their connector's own half
        yield transfers
        yield from (job for name in ("load_jobs", "store_jobs") for job in getattr(transfers, name, {}).values())


@functools.cache
def _unknown_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    known = {name for base in cls.__mro__ for names in _FIELDS.get(base.__name__, ()) for name in names.split()}
    return [field for field in dataclasses.fields(cls) if field.name not in known]


def _is_empty(value: object) -> bool:
    if isinstance(value, list):  # it may have an entry for each request
        return all(each is None or each == [] for each in value)
    return value is None or (isinstance(value, dict | set | tuple) and not value)
