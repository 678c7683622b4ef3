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


def _pads_static_alibi(history: History, op: Operation, ruling: Ruling) -> bool:
    new = [after for before, after in zip(history.seqs, ruling.after.seqs, strict=True) if not before.entries]
    return _may_be_padded(history, op, ruling) and len({len(sequence.entries) for sequence in new} - {0}) > 1


def _may_end_in_padding(history: History, op: Operation, ruling: Ruling) -> bool:
    options = history.options
    return isinstance(op, SeqRm | SeqCp) and options.cache == "right" and options.kv_unified and options.n_seq_max > 1


QUIRKS = (
    Rule(
        "with ALiBi and a static cache, a padded batch needs the widened mask that generate makes", _pads_static_alibi
    ),
)

REFUSALS = (
    Rule("a full window or a state can be cropped only by what it recorded since the last crop", rewinds_lossy_cache),
    Rule("padding takes up room in a static cache", _may_be_padded),
    Rule("a crop counts columns, so it cannot take a row's last tokens from between padding", _may_end_in_padding),
)


class Transformers(PythonLibrary):
    distribution = "transformers"
    releases = ("5.27.1",)
    install = "pip install '.[transformers]', in a clone of kvcheck"
    modules = ("transformers", "torch")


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
            quirks=QUIRKS if any(layer.slopes for layer in spec.attention) else (),
            refusals=REFUSALS,
            untried=("offloading", "QuantizedCache"),
            arithmetic=arithmetic,
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        self._import()
        self._check_cache(options)
        if options.cache_type != "f32":
            raise Unsupported(f"the transformers target has no {options.cache_type} cache")
        return TransformersSession(loaded(model, options.flash_attn), model, options)
