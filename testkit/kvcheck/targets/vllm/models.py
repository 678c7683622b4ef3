"""Which models with states the installed vLLM has, and where their layers can save a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any

from kvcheck import AnyModel, Unsupported
from kvcheck.targets.vllm import release
from kvcheck.targets.vllm.options import Menu
from kvengine import Model

_LAYERS = {
    "MambaMixer2": ("model_executor/layers/mamba/mamba_mixer2.py", (1,)),
    "ShortConv": ("model_executor/layers/mamba/short_conv.py", (1,)),
    "DeltaAttention": ("models/kimi_k3/nvidia/kda.py", (64, 32, 16)),
    "GatedDeltaNet": ("model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py", (64, 64, None)),
}
"""By a part of its class's name: a layer's file, and the alignments that it has with one kernel or another."""
_FOR_ALIGNED_BLOCKS: Menu = {
    "block_size": (64, 64, 128),
    "n_ctx": (256, 129, 192, 320, 513),
    "n_batch": (256, 512, 128, 100, 65, 64, 17),
}
_SMALL_STATES = {"d_state": 4, "n_group": 1, "n_head": 4, "n_head_kv": 4, "n_expert": 0}


def require_the_architecture(model: AnyModel) -> None:
    """Those without states it can also run through transformers."""
    if model.memory_spec.states and not _source_of(model):
        raise Unsupported(f"this release of vLLM has no {model.arch}")


def alignments_of(model: AnyModel) -> tuple[int | None, ...]:
    """None if its layers save no checkpoint inside a prefill."""
    if not model.memory_spec.states:
        return (None,)
    text = _source_of(model)
    for name, (file, alignments) in _LAYERS.items():
        if name in text and "checkpoint_alignment" in _source(file):
            return alignments
    return (None,)


def menu_of(model: AnyModel) -> Menu:
    """Where the kernel decides the alignment, that is an option. vLLM makes a block a multiple of it."""
    alignments = alignments_of(model)
    return {"checkpoint_alignment": alignments, **_FOR_ALIGNED_BLOCKS} if len(alignments) > 1 else {}


def sizes_for_the_real_runner(model: AnyModel) -> Mapping[str, Any]:
    """Without them, vLLM would enlarge a Mamba hybrid's blocks to hold a state, or need kernels for its experts."""
    hparams = vars(model.hparams) if isinstance(model, Model) else {}
    is_hybrid = "n_ssm_head" in hparams and model.memory_spec.attention
    return {name: value for name, value in _SMALL_STATES.items() if is_hybrid and name in hparams}


def _source_of(model: AnyModel) -> str:
    """The text of vLLM's implementation, if it has one."""
    module = f"model_executor/models/{model.arch}"
    if isinstance(model, Model):
        release.load()
        from vllm import ModelRegistry

        entry = ModelRegistry.models.get(model.architecture.hf_class)
        if entry is None or entry.module_name.endswith(".transformers"):
            return ""
        module = entry.module_name.removeprefix("vllm.").replace(".", "/")
    return _source(f"{module}.py") or _source(f"{module}/**/*.py") or _source(f"models/{model.arch}/**/*.py")


@functools.cache
def _source(pattern: str) -> str:
    release.load()
    from kvcheck.targets.vllm.asking import source

    return source(pattern)
