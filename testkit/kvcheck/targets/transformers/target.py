"""The transformers target. The library is imported when the first context is opened."""

from pathlib import Path
from typing import Any

from kvcheck import (
    AnyModel,
    Arithmetic,
    Capabilities,
    ContextOptions,
    Decode,
    History,
    Rule,
    Ruling,
    SeqCp,
    SeqRm,
    Unsupported,
)
from kvcheck.ext import Operation
from kvcheck.ext.scripted import LIMITS, OPS, PRECONDITIONS, PythonLibrary, ScriptedTarget, rewinds_lossy_cache
from kvcheck.targets.transformers.loading import loaded
from kvcheck.targets.transformers.session import TransformersSession


def _may_be_padded(history: History, op: Operation, ruling: Ruling) -> bool:
    options = history.options
    return isinstance(op, Decode) and options.cache == "static" and options.kv_unified and options.n_seq_max > 1


def _rewinds_without_a_crop(history: History, op: Operation, ruling: Ruling) -> bool:
    from transformers.cache_utils import StaticLayer

    return isinstance(op, SeqRm | SeqCp) and history.options.cache == "static" and not hasattr(StaticLayer, "crop")


def _may_end_in_padding(history: History, op: Operation, ruling: Ruling) -> bool:
    options = history.options
    return isinstance(op, SeqRm | SeqCp) and options.cache == "right" and options.kv_unified and options.n_seq_max > 1


REFUSALS = (
    Rule("a full window or a state can be cropped only by what it recorded since the last crop", rewinds_lossy_cache),
    Rule("a static cache has no crop in this release", _rewinds_without_a_crop),
    Rule("padding takes up room in a static cache", _may_be_padded),
    Rule("a crop counts columns, so it cannot take a row's last tokens from between padding", _may_end_in_padding),
)


class Transformers(PythonLibrary):
    distribution = "transformers"
    releases = ("5.27.1",)
    install = "pip install '.[transformers]', in a clone of kvcheck"
    modules = ("transformers", "torch")
    lazy_modules = ("transformers.modeling_utils",)

    @property
    def devices(self) -> tuple[str, ...]:
        import torch

        card = torch.accelerator.current_accelerator(check_available=True)
        numbered = [f"{card.type}:{i}" for i in range(torch.accelerator.device_count())] if card else []
        return ("cpu", *([card.type] if card else []), *numbered)


class TransformersTarget(Transformers, ScriptedTarget):
    name = "transformers"
    catalogue = Path(__file__).with_name("faults")
    caches = ("default", "select", "static", "right")

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        self._check_cache(options)
        spec = model.memory_spec
        menu: dict[str, tuple[Any, ...]] = {
            "n_ctx": (48, 8, 24, 32, 64, 64, 96),
            "n_seq_max": (2, 1, 2, 3, 3, 4),
            "n_ubatch": (32, 32, 32, 1, 2, 3, 4, 8),
            "kv_unified": (True, True, True, True, False),
        }
        if spec.kind != "recurrent":
            menu |= {"cache": ("default", "default", "select", "static"), "flash_attn": (False, True)}
        if spec.kind in ("kv", "sparse"):  # a window would count the padding, and a state would decay over it
            menu["cache"] += ("right",)
        if spec.kind == "iswa":
            menu["swa_full"] = (False, False, False, True)
        menu["n_rollback"] = (0, 0, 0, 4) if spec.kind in ("kv", "sparse") else (0, 0, 1, 2, 4, 8)
        arithmetic = Arithmetic(f32_angles=True, exact_halves=True)
        return Capabilities(
            ops=OPS,
            options=menu,
            limits=LIMITS,
            preconditions=PRECONDITIONS,
            refusals=REFUSALS,
            untried=("offloading", "QuantizedCache"),
            arithmetic=arithmetic,
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        self._import()
        self._check_cache(options)
        if options.cache_type != "f32":
            raise Unsupported(f"the transformers target has no {options.cache_type} cache")
        return TransformersSession(loaded(model, options.flash_attn, self.backend), model, options)
