"""ONNX Runtime GenAI as a target. The library is imported when the first context is opened."""

import os
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Capabilities, ContextOptions, Rule, Unsupported, dense_capabilities
from kvcheck.ext.scripted import LIMITS, ScriptedTarget, rewinds_lossy_cache
from kvcheck.targets.onnxruntime.loading import EXPORTER, loaded
from kvcheck.targets.onnxruntime.session import OnnxRuntimeSession

_REFUSALS = (Rule("a state, or a window that has moved on, cannot be rewound", rewinds_lossy_cache),)


class OnnxRuntimeTarget(ScriptedTarget):
    name = "onnxruntime"
    distribution = "onnxruntime-genai"
    releases = ("0.18.0",)
    install = "pip install '.[onnxruntime]', in a clone of kvcheck"
    modules = ("onnxruntime_genai",)
    catalogue = Path(__file__).with_name("faults")
    exporter = EXPORTER
    caches = ("default", "growing")
    devices = ("cpu",)
    isolated = True

    def __init__(self) -> None:
        os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
        super().__init__()

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        self._check_cache(options)
        spec = model.memory_spec
        menu: dict[str, tuple[Any, ...]] = {
            "n_ctx": (64, 16, 32, 128),
            "n_seq_max": (2, 1, 3, 4),
            "n_ubatch": (32, 32, 32, 1, 2, 3, 8),
            "kv_unified": (True, True, False),
            "cache": ("default", "default", "growing"),
        }
        if spec.windows:
            menu["swa_full"] = (False, False, True)
        return dense_capabilities(
            ("decode", "seq_rm", "seq_keep", "clear"),
            options=menu,
            limits={**LIMITS, "n_ctx": 4096},  # the context of a tiny model
            refusals=_REFUSALS if spec.states or not _keeps_windows(model, options) else (),
            arithmetic=Arithmetic(f32_angles=True),
            untried=("chunk_size", "beam search", "snapshot_state", "Engine"),
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        self._import()
        self._check_cache(options)
        if options.cache_type != "f32":
            raise Unsupported(f"the onnxruntime target has no {options.cache_type} cache")
        return OnnxRuntimeSession(loaded(model, _keeps_windows(model, options)), model, options)


def _keeps_windows(model: AnyModel, options: ContextOptions) -> bool:
    """Whether windowed layers have a cache of the full length. Only a shared buffer can be a shorter one."""
    return bool(model.memory_spec.windows) and (options.swa_full or options.cache == "growing")
