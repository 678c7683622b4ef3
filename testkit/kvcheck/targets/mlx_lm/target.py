"""The mlx-lm target. The library is imported when the first context is opened."""

import functools
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Capabilities, ContextOptions, Rule, Unsupported
from kvcheck.ext import summary
from kvcheck.ext.scripted import (
    LIMITS,
    MOST_MODELS,
    OPS,
    PRECONDITIONS,
    Program,
    PythonLibrary,
    ScriptedTarget,
    load,
    rewinds_lossy_cache,
)
from kvcheck.targets.mlx_lm.session import GROUP_SIZE, MlxLmSession, dialect_for

REQUIRED: dict[str, dict[str, Any]] = {"llama4": {"n_expert_used": 1}, "glm-dsa": {"index_layers": (0, 1, 2)}}
"""Hyperparameters without which mlx-lm does not load a model."""

REFUSALS = (Rule("a full window or a state cannot be trimmed, as can_trim_prompt_cache says", rewinds_lossy_cache),)


class MlxLm(PythonLibrary):
    distribution = "mlx-lm"
    releases = ("0.32.2",)
    install = "pip install '.[mlx]', in a clone of kvcheck"
    modules = ("mlx_lm", "mlx")

    @property
    def devices(self) -> tuple[str, ...]:
        import mlx.core as mx

        return ("cpu", "gpu") if mx.is_available(mx.gpu) else ("cpu",)


class MlxLmTarget(MlxLm, ScriptedTarget):
    name = "mlx-lm"
    catalogue = Path(__file__).with_name("faults")
    caches = ("default", "batch", "left")
    model_format = "mlx"

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        self._check_cache(options)
        spec = model.memory_spec
        menu: dict[str, tuple[Any, ...]] = {
            "n_ctx": (48, 16, 24, 32, 64, 64, 96, 272),  # buffers grow in steps of 256
            "n_seq_max": (2, 1, 2, 3, 3, 4),
            "n_ubatch": (32, 32, 32, 1, 2, 3, 4, 8),
            "kv_unified": (True, True, True, True, False),
            "cache": ("default", "default", "batch", "left"),
        }
        if spec.kind == "kv":
            menu["max_kv_size"] = (None,) * 6 + (6, 12)
        widths = [width for layer in spec.attention for width in (layer.key_width, layer.value_width)]
        if widths and not spec.windows and all(width % GROUP_SIZE == 0 for width in widths):
            menu["cache_type"] = ("f32", "f32", "f32", "q8_0")
        arithmetic = Arithmetic(f32_angles=True)
        return Capabilities(
            ops=OPS,
            options=menu,
            limits=LIMITS,
            hparams=REQUIRED.get(model.arch, {}),
            preconditions=PRECONDITIONS,
            refusals=REFUSALS,
            arithmetic=arithmetic,
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        self._import()
        self._check_cache(options)
        if options.cache_type == "f16":
            raise Unsupported("mlx-lm keeps a cache in the model's own number format, or quantised")
        return MlxLmSession(loaded(model, self.backend), model, options, self.backend)


@functools.lru_cache(maxsize=MOST_MODELS)
def loaded(model: AnyModel, device: str) -> Any:
    dialect = dialect_for(model, device)
    module = load(dialect, model)
    try:
        Program(dialect, model=module).array(dialect.cacheless, tokens=[1, 2, 3])
    except Exception as error:
        raise Unsupported(f"this {model.arch} fails without any cache: {summary(error)}") from None
    return module
