"""What vLLM's engine core takes for its workers: it declares the layers, and hands each step to the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector

from kvcheck.ext import Slots
from kvcheck.targets.vllm.layers import Configs, Heads, Specs, bytes_of_a_block
from kvcheck.targets.vllm.memory import Layer, Memory
from kvcheck.targets.vllm.offloading import Connector, NativeConnector, SimpleConnector
from kvcheck.targets.vllm.own_half import OwnHalf
from kvcheck.targets.vllm.runner import Runner
from kvcheck.targets.vllm.tensors import SMALL_HEADS, TensorMemory, allocated, our_views
from kvcheck.targets.vllm.transfers import Link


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
    own_half: bool = False
    """Whether the fingerprints lie in tensors, which the connector's own worker half moves."""
    layout: str = "LBNHC"
    """Of those tensors."""
    share: Callable[[Any], None] = lambda buffer: None
    """May move their bytes to where another process can reach them, as it can reach a card's."""
    inspect: Callable[[Any], None] = lambda output: None
    """Sees each step's orders before they are followed."""


class Executor:
    def __init__(self, config: Any, machine: Machine, slots: Slots) -> None:
        self._config, self._machine = config, machine
        self._layers = {f"model.layers.{i}.{layer.kind}": layer for i, layer in enumerate(machine.layers)}
        self._alignment = machine.checkpoint_alignment if config.cache_config.enable_prefix_caching else None
        self.memory = Memory(slots)

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        return self._declare(Configs)

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return self._declare(Specs)

    def _declare(self, form: type[Configs | Specs]) -> list[dict[str, Any]]:
        heads = SMALL_HEADS if self._machine.own_half else Heads()
        self._declaration = form(self._config, self._layers, self._machine.wider, self._alignment, heads)
        return [self._declaration.declared()]

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [[self._machine.layout]]

    def determine_available_memory(self) -> list[int]:
        fewest = 1 + self._declaration.n_blocks_of_a_request()  # and the null block
        self._config.cache_config.num_gpu_blocks_override = fewest + self._machine.n_spare_blocks
        return [1]

    def initialize_from_config(self, caches: Sequence[Any]) -> None:
        config, (cache,) = self._config, caches
        for name in vars(cache).keys() & {"hash_block_size", "cache_hit_alignment_tokens"}:  # [worker/gpu_worker.py]
            setattr(config.cache_config, name, getattr(cache, name))
        self.connector: Connector
        if self._machine.own_half:
            tensors = allocated(config, cache)
            views = our_views(tensors, self._machine.share)
            self.memory = TensorMemory(self.memory.slots, views, self._layers, cache.kv_cache_groups)
            self.connector = OwnHalf(self.memory, config, cache, tensors)
        else:
            self.connector = self._connect(config.kv_transfer_config, bytes_of_a_block(cache))
        groups = [self._declaration.group(group) for group in cache.kv_cache_groups]
        self.runner = Runner(config, groups, self._alignment, self.memory, self.connector)
        self.take_draft_token_ids = self.runner.take_draft_token_ids

    def get_simple_cpu_offload_num_blocks(self) -> int:
        return self._machine.n_offloaded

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
        self._machine.inspect(output)
        self._result = _Future(self.runner.execute(output), self.connector, self.memory.step)
        return self._result

    def sample_tokens(self, grammar: None, non_block: bool = False) -> "_Future":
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
