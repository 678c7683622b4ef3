"""What SGLang needs to run on a CPU, without its compiled kernels."""

import contextlib
import functools
import importlib
import importlib.machinery
import logging
import os
import re
import sys
import types
import warnings
from typing import Any

from kvcheck.targets.vllm_engine.interpreter import adjust_the_interpreter

REPLACED = (
    "the tokenizer's process",
    "HiCache's copy kernels",
    "pinned memory",
    "compiled kernels, by SGLang's own in Triton or torch",
)
_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "1",  # so that short answers overfill a pool, as very long ones do
    "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",  # else it takes the log of a probability, which is inexact below -87
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
}
_ABSENT = ("sgl_kernel.", "torchvision.", "sglang.srt.multimodal.exact_gpu_image_preprocess.")
_AS_ON_A_CARD = tuple(
    f"sglang.{name}"
    for name in ("kernels", "srt.speculative", "srt.mem_cache", "srt.layers.attention", "srt.models.qwen3_")
)
_PRELOADED = (
    *("srt.managers.scheduler", "srt.managers.tp_worker", "srt.models.registry", "srt.arg_groups.pipeline"),
    *("srt.arg_groups.model_hook", "srt.mem_cache.rust_tree_core.adapter", "srt.layers.attention.triton_backend"),
)
_OUT_OF_REACH = re.compile(r"does not support float32|BFloat16 != float|'sgl_kernel' object|not compiled with CUDA")


class Lacking(BaseException):
    """SGLang has called what cannot run here. It is no `Exception`, so that SGLang does not take it for its own."""


class _Name(type):
    """Can be imported and inherited from, but not called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Name(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise Lacking(cls.__name__)


class _Absent(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(_Name(self.__name__, (), {}), name)


class _Finder:
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if f"{name}.".startswith(_ABSENT) else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


@functools.cache
def load() -> None:
    """Imports SGLang, with all that each fork would import again. It starts no thread."""
    os.environ.update(_ENVIRONMENT)
    importlib.import_module("transformers.utils").is_torchvision_available()  # it remembers the true answer
    sys.meta_path.insert(0, _Finder())
    logging.getLogger("sglang.srt.models.registry").setLevel(logging.ERROR)  # it names each model that lacks a package
    with warnings.catch_warnings(action="ignore"):
        _take_the_portable_paths()
        for name in _PRELOADED:
            _module(name)
    _pin_nothing()
    adjust_the_interpreter()
    _module("kernels.ops.lora.dense.lora_tuning_config").get_device_name = lambda: "cpu"
    for pool in ("mha", "mla", "mamba"):
        vars(_module(f"srt.mem_cache.pool_host.{pool}")).update(
            transfer_kv_direct=_owned(_copy_layers),
            transfer_kv_all_layer_direct_lf_pf=_owned(_store_pages),
            transfer_kv_per_layer_direct_pf_lf=_owned(_load_pages),
        )


def _module(name: str) -> Any:
    return importlib.import_module(f"sglang.{name}")


def _take_the_portable_paths() -> None:
    """Most kernels are also written in Triton. SGLang chooses those where it is not on a CPU, or on Intel's cards."""
    is_cpu = _module("srt.utils").is_cpu
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and vars(module).get("is_cpu") is is_cpu:
            vars(module)["is_cpu"] = lambda: not sys._getframe(1).f_globals["__name__"].startswith(_AS_ON_A_CARD)
    for name in (
        "kernels.ops.speculative.spec_tree",
        "kernels.ops.speculative.cache_locs",
        "srt.speculative.eagle_utils",
    ):
        _module(name)._is_xpu = True
    _module("srt.arg_groups.mamba_hook")._platform_supports_mamba_cache_extra_buffer = lambda: True
    convolution, mamba = _module("kernels.ops.mamba.causal_conv1d_triton"), _module("srt.layers.attention.mamba.mamba")
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        vars(mamba).update(dict.fromkeys((name, f"{name}_triton"), getattr(convolution, name)))


def _pin_nothing() -> None:
    import torch

    def unpinned(make: Any) -> Any:
        return lambda *arguments, **keywords: make(*arguments, **keywords | {"pin_memory": False})

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.cpu.device = contextlib.nullcontext
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    _module("srt.mem_cache.pool_host.common")._cuda_host_register = lambda *_, **__: None


def _owned(replacement: Any) -> Any:
    def call(**keywords: Any) -> None:
        try:
            replacement(**keywords)
        except Exception as error:
            raise Lacking(f"{replacement.__name__}: {error}") from error

    return call


def _copy_layers(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _store_pages(src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    """On the host, keys and values each have the shape (page, layer, token, ...)."""
    n_layers = len(src_ptrs) // len(dst_ptrs)
    for i, source in enumerate(src_ptrs):
        dst_ptrs[i // n_layers][dst_indices // page_size, i % n_layers, dst_indices % page_size] = source[src_indices]


def _load_pages(
    src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, layer_id: int, page_size: int
) -> None:
    for source, destination in zip(src_ptrs, dst_ptrs, strict=True):
        destination[dst_indices] = source[src_indices // page_size, layer_id, src_indices % page_size]


def is_the_hosts(error: BaseException) -> bool:
    """Whether it comes of running without a card, or was raised in a replacement."""
    is_the_interpreters = type(error).__name__ == "InterpreterError"
    return isinstance(error, Lacking) or is_the_interpreters or bool(_OUT_OF_REACH.search(str(error)))
