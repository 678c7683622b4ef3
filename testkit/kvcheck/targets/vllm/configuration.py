"""vLLM's configuration, for a model that has no weights."""

import copy
import functools
import json
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm import ModelRegistry, config as configs
from vllm.model_executor.models.config import MambaModelConfig

_ARCHITECTURE = "StandIn"
configs.vllm.HAS_TRITON = True  # so that it chooses the runner that it would on a card


class _StandIn(torch.nn.Module):  # type: ignore[misc]
    """What vLLM looks for in a language model that takes adapters. None of it is called."""

    supports_lora = True
    packed_modules_mapping: ClassVar[dict[str, Any]] = {}
    embedding_modules: ClassVar[dict[str, Any]] = {}

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def forward(self, input_ids: Any, positions: Any) -> None: ...

    def compute_logits(self, hidden_states: Any) -> None: ...


for _name in (_ARCHITECTURE, f"Eagle{_ARCHITECTURE}"):
    ModelRegistry.register_model(_name, _StandIn)


def configure(
    max_model_len: int,
    cache: dict[str, Any],
    scheduler: dict[str, Any],
    max_loras: int,
    has_states: bool,
    speculative: dict[str, Any] | None = None,
    kv_transfer: dict[str, Any] | None = None,
) -> Any:
    """Each dictionary holds arguments of the configuration class of its name."""
    model, drafts = _models(json.dumps(speculative))
    model = copy.copy(model)
    model.max_model_len = max_model_len
    config = configs.VllmConfig(
        model_config=model,
        cache_config=configs.CacheConfig(**cache),
        scheduler_config=configs.SchedulerConfig(max_model_len=max_model_len, is_encoder_decoder=False, **scheduler),
        lora_config=configs.LoRAConfig(max_loras=max_loras) if max_loras else None,
        load_config=configs.LoadConfig(load_format="dummy"),
        speculative_config=drafts,
        kv_transfer_config=kv_transfer and configs.KVTransferConfig(**copy.deepcopy(kv_transfer)),
    )
    if has_states:  # the rules that vLLM applies to such a model
        MambaModelConfig.verify_and_update_config(config)
    return config


@functools.cache
def _models(speculative: str) -> tuple[Any, Any]:
    """These take as long to make as a case takes to run."""
    with tempfile.TemporaryDirectory() as folder:
        shape = {"model_type": "llama", "architectures": [_ARCHITECTURE], "max_position_embeddings": 2**31}
        Path(folder, "config.json").write_text(json.dumps(shape), encoding="utf-8")
        model = configs.ModelConfig(folder, skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
        if (drafts := json.loads(speculative)) is None:
            return model, None
        drafts |= {"target_model_config": model, "target_parallel_config": configs.ParallelConfig()}
        return model, configs.SpeculativeConfig(model=None if drafts["method"] == "ngram" else folder, **drafts)
