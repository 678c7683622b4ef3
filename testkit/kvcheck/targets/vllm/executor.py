"""What vLLM's engine core takes for its workers: it declares the layers, and hands each step to the runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from kvcheck.ext import Slots
from kvcheck.targets.vllm.memory import Layer, Memory
from kvcheck.targets.vllm.offloading import Connector, NativeConnector, SimpleConnector
from kvcheck.targets.vllm.runner import Runner
from kvcheck.targets.vllm.transfers import Link

_HEAD_SIZE = 512
"""A token then takes a page of the host's memory, and no offloaded chunk is padded."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What vLLM would learn from the model and the hardware."""

    layers: Sequence[Layer]
    wider: str | None = None
    """A kind of layer whose keys are twice as wide. vLLM gives the others blocks twice as long."""
    checkpoint_alignment: int | None = 1
    """Where in a prefill the state layers can save a checkpoint: anywhere for Mamba-2, and nowhere for Mamba-1."""
    largest_image: int = 1
    n_spare_blocks: int = 0
    """Beyond the fewest that vLLM starts with."""
    n_offloaded: int = 0
    """How many chunks the host has room for."""
    link: Link = field(default_factory=Link)


class Executor:
    def __init__(self, config: Any, machine: Machine, slots: Slots) -> None:
        self._config, self._machine = config, machine
        self._layers = {f"model.layers.{i}.{layer.kind}": layer for i, layer in enumerate(machine.layers)}
        self.memory = Memory(slots)

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        return [{name: self._declare(layer) for name, layer in self._layers.items()}]

    def _declare(self, layer: Layer) -> Any:
        """As `get_kv_cache_config` of vLLM's layers does."""
        cache, machine = self._config.cache_config, self._machine
        if layer.kind == "state":
            alignment = machine.checkpoint_alignment if cache.enable_prefix_caching else None
            return managers.MambaManager.layer_config(
                MambaSpec(cache.mamba_block_size, ((cache.block_size, 2 * _HEAD_SIZE),), (torch.float32,)),
                enable_prefix_caching=cache.enable_prefix_caching,
                num_speculative_blocks=self._config.num_speculative_tokens,
                num_prefill_checkpoint_blocks=int(alignment is not None),
                prefill_checkpoint_alignment=alignment,
            )
        n_heads = 2 if layer.kind == machine.wider else 1
        spec = AttentionSpec(
            block_size=cache.block_size, num_kv_heads=n_heads, head_size=_HEAD_SIZE, dtype=torch.float32
        )
        if layer.kind == "window":
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=layer.size)
        if layer.kind == "chunked":
            return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=layer.size)
        return replace(managers.FullAttentionManager.layer_config(spec), is_draft=layer.kind == "draft")

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBNHC"]]

    def determine_available_memory(self) -> list[int]:
        config = self._config
        groups = get_global_kv_cache_groups(config, self.get_kv_cache_layer_configs())
        fewest = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)  # and the null block
        config.cache_config.num_gpu_blocks_override = fewest + self._machine.n_spare_blocks
        return [1]

    def initialize_from_config(self, caches: Sequence[Any]) -> None:
        config, (cache,) = self._config, caches
        config.cache_config.hash_block_size = cache.hash_block_size  # [worker/gpu_worker.py]
        config.cache_config.cache_hit_alignment_tokens = cache.cache_hit_alignment_tokens
        self.connector = self._connect(config.kv_transfer_config, cache.kv_cache_tensors[0].size // cache.num_blocks)
        self.runner = Runner(config, cache.kv_cache_groups, self._layers, self.memory, self.connector)
        self.take_draft_token_ids = self.runner.take_draft_token_ids

    def _connect(self, transfer: Any, block_bytes: int) -> Connector:
        link = self._machine.link
        if transfer is None:
            return Connector(self.memory, link)
        extra = transfer.kv_connector_extra_config
        blocks_per_chunk = extra.get("blocks_per_chunk", 1)
        extra["cpu_bytes_to_use"] = self._machine.n_offloaded * blocks_per_chunk * block_bytes
        if issubclass(KVConnectorFactory.get_connector_class(transfer), OffloadingConnector):
            return NativeConnector(self.memory, link, blocks_per_chunk)
        return SimpleConnector(self.memory, Link(link.delay))

    def execute_model(self, output: Any, non_block: bool) -> "_Future":
        """Steps run in order on one stream, so to run each at once is to run it as the device might."""
        self._result = _Future(self.runner.execute(output), self.connector, self.memory.step)
        return self._result

    def sample_tokens(self, grammar: None, non_block: bool) -> "_Future":
        return self._result

    def _nothing(self, *arguments: Any) -> list[Any]:
        return []

    set_kv_cache_layout = compile_or_warm_up_model = collective_rpc = shutdown = _nothing
    init_kv_output_aggregator = get_kv_connector_handshake_metadata = _nothing


@dataclass
class _Future:
    output: Any
    connector: Connector
    step: int

    def result(self) -> Any:
        self.connector.last_awaited = self.step
        return self.output
