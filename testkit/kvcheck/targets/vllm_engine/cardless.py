"""Lets vLLM's GPU model runner and Triton kernels run on a CPU, under Triton's interpreter. Import it before vLLM.

No kernel is replaced. Streams and events are those of vLLM's CPU worker, in which all work ends at once.
"""

import contextlib
import ctypes
import dataclasses
import importlib
import importlib.util
import os
from typing import Any
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

import numpy as np
import torch
from vllm import platforms

_CAPABILITY = platforms.interface.DeviceCapability(8, 0)


def _returning(value: Any) -> Any:
    return staticmethod(lambda *arguments, **keywords: value)


class Cardless(platforms.interface.Platform):  # type: ignore[misc]
    _enum = platforms.interface.PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    get_attn_backend_cls = _returning("vllm.v1.attention.backends.triton_attn.TritonAttentionBackend")
    get_device_capability = _returning(_CAPABILITY)
    get_device_name = _returning("cpu")
    get_current_memory_usage = _returning(0)
    num_compute_units = _returning(1)
    support_hybrid_kv_cache = _returning(True)
    is_pin_memory_available = _returning(False)
    import_kernels = manual_seed_all = set_device = check_runner_kv_caches_multi_layer = _returning(None)

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = f"{__name__}.Worker"
        config.kernel_config.enable_jit_warmup = False
        config.cache_config.kv_cache_memory_bytes = 2**26  # so that no run is profiled


vars(platforms)["_current_platform"] = Cardless()
_cpu_worker: Any = importlib.import_module("vllm.v1.worker.cpu_worker")


class Worker(_cpu_worker.CPUWorker):  # type: ignore[misc]
    _maybe_get_memory_pool_context = _returning(contextlib.nullcontext())


def _stub_the_device() -> None:
    torch.ops._C.init_cpu_memory_env = torch.accelerator.empty_host_cache = lambda *arguments: None
    torch.cuda.get_device_capability = lambda device=None: _CAPABILITY
    torch.Event.elapsed_time, torch.Event.query = _returning(1.0), _returning(True)
    torch.Stream.priority_range, torch.Stream.cuda_stream = _returning((0, 0)), 0
    Cardless.Stream, Cardless.stream = torch.Stream, staticmethod(torch.cuda.stream)
    Cardless.current_stream = staticmethod(torch.cuda.current_stream)
    registry: Any = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda function: function()  # another process would lack this platform
    attention: Any = importlib.import_module("vllm.v1.attention.backends.triton_attn")
    attention.NUM_PAR_SOFTMAX_SEGMENTS = 2  # a card runs a decode's 16 parts at once, and the interpreter in turn


def _copy(sources: Any, destinations: Any, sizes: Any, **order: Any) -> None:
    for source, destination, size in zip(sources.tolist(), destinations.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(destination, source, size)


def _copy_at_once(
    self: Any,
    src_blocks: Any,
    dst_blocks: Any,
    is_store: bool,
    event_idx: int,
    events_list: Any,
    wait_event: Any = None,
) -> None:
    """Not in the simple connector's thread, so that a case always does the same."""
    layers = self._store_params if is_store else self._load_params
    sources = layers.src_bases[:, None] + np.array(src_blocks, np.uint64) * layers.bpb[:, None]
    destinations = layers.dst_bases[:, None] + np.array(dst_blocks, np.uint64) * layers.bpb[:, None]
    _copy(sources.ravel(), destinations.ravel(), layers.bpb.repeat(len(src_blocks)))
    events_list.append((event_idx, torch.Event()))


def _offload_by_memmove() -> None:
    """The connectors' own workers run, but for the driver's calls that copy."""
    simple: Any = importlib.import_module("vllm.v1.simple_kv_offload.copy_backend")
    simple.DmaCopyBackend.launch_copy = _copy_at_once
    vars(importlib.import_module("vllm.v1.simple_kv_offload.cuda_mem_ops"))["_batch_memcpy"] = (None, 1)
    importlib.import_module("vllm._custom_ops").swap_blocks_batch = _copy  # type: ignore[attr-defined]
    if importlib.util.find_spec("vllm.v1.kv_offload.cpu.platforms"):
        runtimes = importlib.import_module("vllm.v1.kv_offload.cpu.platforms.factory").DeviceRuntimeFactory
        cuda = importlib.import_module("vllm.v1.kv_offload.cpu.platforms.cuda").CudaRuntime
        cuda.capabilities = dataclasses.replace(cuda.capabilities, shared_region=False, async_init=False)
        runtimes.register(Cardless._enum, cuda.__module__, cuda.__name__)
    else:
        spec = importlib.import_module("vllm.v1.kv_offload.cpu.spec")
        spec.current_platform = mock.Mock(is_cuda=lambda: False, is_xpu=lambda: False)  # type: ignore[attr-defined]


_stub_the_device()
_offload_by_memmove()
