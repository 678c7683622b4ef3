"""Whether the installed vLLM is one that the stand-in worker understands."""

import dataclasses
import functools
import importlib
import importlib.metadata

from kvcheck import UsageError
from kvcheck.ext import described

TESTED = ("0.35.0",)

_OUTPUT = "vllm.v1.core.sched.output"
_NATIVE = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.common"
_FIELDS = {
    (_OUTPUT, "SchedulerOutput"): (
        """scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens finished_req_ids
        scheduled_spec_decode_tokens scheduled_encoder_inputs free_encoder_mm_hashes encoder_input_updates skip_drafts
        preempted_req_ids kv_connector_metadata has_sync_kv_loads new_block_ids_to_zero kv_cache_block_copies
        num_spec_tokens_to_schedule""",
        """iteration_details has_structured_output_requests has_structured_output_spec_decode has_pending_kv_transfers
        pending_structured_output_tokens aux_output_connector_metadata ec_connector_metadata kv_connector_block_state
        encoder_cache_events encoder_cache_epoch""",
    ),
    (_OUTPUT, "NewRequestData"): (
        "req_id mm_features block_ids num_computed_tokens lora_request prefill_token_ids",
        "prompt_token_ids sampling_params pooling_params prompt_embeds prompt_is_token_ids replay_start",
    ),
    (_OUTPUT, "CachedRequestData"): ("req_ids new_block_ids num_computed_tokens", "new_token_ids num_output_tokens"),
    (_NATIVE, "OffloadingConnectorMetadata"): ("load_jobs store_jobs jobs_to_flush", "offloading_enabled"),
    (_NATIVE, "TransferJob"): ("req_id src_spec dst_spec sync", ""),
    ("vllm.v1.simple_kv_offload.metadata", "SimpleCPUOffloadMetadata"): (
        """load_event load_gpu_blocks load_cpu_blocks load_event_to_reqs store_event store_gpu_blocks store_cpu_blocks
        need_flush""",
        "",
    ),
}
"""For each class that reaches the worker: the fields that it acts on, and those of features that no case turns on
or that have no bearing on blocks."""


def refusal(reason: str) -> UsageError:
    version = importlib.metadata.version("vllm")
    return UsageError(f"vLLM {version} cannot be checked: {reason}. kvcheck was tested with {', '.join(TESTED)}")


@functools.cache
def load() -> None:
    """Import vLLM, which takes seconds."""
    try:
        importlib.import_module("kvcheck.targets.vllm.host")
        require_known_fields()
        importlib.import_module("kvcheck.targets.vllm.server")
    except (ImportError, AttributeError) as error:
        raise refusal(described(error)[0]) from None


def require_known_fields() -> None:
    """To ignore an order of the scheduler's would be to pass what was not checked."""
    for (module, name), (used, unused) in _FIELDS.items():
        fields = {field.name for field in dataclasses.fields(getattr(importlib.import_module(module), name))}
        if unknown := fields - {*used.split(), *unused.split()}:
            raise refusal(f"its {name} has {', '.join(sorted(unknown))}, which kvcheck's worker does not know")
        if missing := {*used.split()} - fields:
            raise refusal(f"its {name} lacks {', '.join(sorted(missing))}")
