"""Declaring the layers' caches to vLLM, and reading the groups that it makes of them.

A release asks for one of two things: a spec, whose class says how the layer attends, or a config that wraps a spec.
"""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvcheck.targets.vllm.asking import call
from kvcheck.targets.vllm.memory import Layer


class Heads(NamedTuple):
    """Those of a layer's keys. By default a token takes a page of the host's memory, so that no chunk is padded."""

    n: int = 1
    size: int = 512


class Group(NamedTuple):
    """Layers that share a block table."""

    layers: Sequence[Layer]
    block_size: int
    table_width: int


@dataclass(frozen=True)
class _Declaration:
    config: Any
    layers: Mapping[str, Layer]
    wider: str | None
    checkpoint_alignment: int | None
    heads: Heads

    def declared(self) -> dict[str, Any]:
        return {name: self._declare(layer) for name, layer in self.layers.items()}

    def _declare(self, layer: Layer) -> Any:
        raise NotImplementedError

    def _keys(self, layer: Layer) -> dict[str, Any]:
        n_heads, block_size = self.heads.n * (2 if layer.kind == self.wider else 1), self.config.cache_config.block_size
        return {"block_size": block_size, "num_kv_heads": n_heads, "head_size": self.heads.size, "dtype": torch.float32}

    def _state(self) -> dict[str, Any]:
        cache = self.config.cache_config
        shape = (cache.block_size, 2 * self.heads.n * self.heads.size)
        return {"block_size": cache.mamba_block_size, "shapes": (shape,), "dtypes": (torch.float32,)}

    def _keeping(self) -> dict[str, Any]:
        """Which states a request keeps."""
        keeping = {"num_speculative_blocks": self.config.num_speculative_tokens}
        if self.checkpoint_alignment is not None:
            keeping |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": self.checkpoint_alignment}
        return keeping


class Configs(_Declaration):
    """As `get_kv_cache_config` of vLLM's layers does."""

    def _declare(self, layer: Layer) -> Any:
        if layer.kind == "state":
            spec, caches = specs.MambaSpec(**self._state()), self.config.cache_config.enable_prefix_caching
            return managers.MambaManager.layer_config(spec, enable_prefix_caching=caches, **self._keeping())
        spec = specs.AttentionSpec(**self._keys(layer))
        if layer.kind == "window":
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=layer.size)
        if layer.kind == "chunked":
            return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=layer.size)
        return replace(managers.FullAttentionManager.layer_config(spec), is_draft=layer.kind == "draft")

    def n_blocks_of_a_request(self) -> int:
        groups = _planning().get_global_kv_cache_groups(self.config, [self.declared()])
        return sum(group.max_allocated_blocks_per_request(self.config) for group in groups)

    def group(self, group: Any) -> Group:
        width = group.block_table_width(self.config, self.config.model_config.max_model_len)
        return Group([self.layers[name] for name in group.layer_names], group.block_size, width)


class Specs(_Declaration):
    """As `get_kv_cache_spec` of vLLM's layers does."""

    def _declare(self, layer: Layer) -> Any:
        if layer.kind == "state":
            mode = getattr(self.config.cache_config, "mamba_cache_mode", None)
            return call(specs.MambaSpec, **self._state(), **self._keeping(), mamba_cache_mode=mode)
        if layer.kind == "window":
            return specs.SlidingWindowSpec(**self._keys(layer), sliding_window=layer.size)
        if layer.kind == "chunked":
            return specs.ChunkedLocalAttentionSpec(**self._keys(layer), attention_chunk_size=layer.size)
        return specs.FullAttentionSpec(**self._keys(layer))

    def n_blocks_of_a_request(self) -> int:
        merged = [group.kv_cache_spec for group in _planning().get_kv_cache_groups(self.config, self.declared())]
        return sum(-(-spec.max_memory_usage_bytes(self.config) // spec.page_size_bytes) for spec in merged)

    def group(self, group: Any) -> Group:
        spec = group.kv_cache_spec
        width = spec.max_num_blocks_per_req(self.config, self.config.model_config.max_model_len)
        return Group([self.layers[name] for name in group.layer_names], spec.block_size, width)


def _planning() -> Any:
    """The module that groups layers."""
    is_apart = importlib.util.find_spec("vllm.v1.core.kv_cache_planning")
    return importlib.import_module(f"vllm.v1.core.kv_cache_{'planning' if is_apart else 'utils'}")


def bytes_of_a_block(cache: Any) -> int:
    """Tensors that have a stride are views of one buffer."""
    first = cache.kv_cache_tensors[0]
    size = first.size if first.block_stride else sum(tensor.size for tensor in cache.kv_cache_tensors)
    return int(size // cache.num_blocks)
