"""The llama.cpp target. Making it reads only the header; the library is loaded by the process that opens a context."""

import functools
import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Capabilities, Case, ContextOptions, Outcome, Unsupported, UsageError
from kvcheck.ext import Transcript
from kvcheck.ext.llama_cpp import (
    NEVER_CROSSED,
    Build,
    GgufFile,
    Library,
    build_version,
    find_build,
    installed,
    read_header,
)
from kvcheck.targets.llama_cpp.interface import Interface
from kvcheck.targets.llama_cpp.reproducer import CProgram, command
from kvcheck.targets.llama_cpp.rules import PRECONDITIONS, QUIRKS, REFUSALS
from kvcheck.targets.llama_cpp.session import LlamaCppSession
from kvengine import Blueprint, Model

_LIMITS = {"n_ctx": 2**17, "n_seq_max": 256, "n_ubatch": 2048, "n_rollback": 64, "position": 2**31 - 2}
_MOST_MODELS = 32
_MOST_HALF_PRECISION_LAYERS = 16
"""A deeper model can magnify half-precision rounding past its tolerance, as the tiny gemma3n does."""


class FromABuild:
    """What the library's target and the server's have in common."""

    isolated = True
    model_format = "gguf"
    devices = ("cpu", "cuda")
    releases = ("9222", "llama-cpp-python-0.3.38")
    install = "micromamba create -p DIR -c conda-forge llama.cpp, and then --lib DIR"

    def __init__(self, backend: str = "cpu", lib: str | None = None) -> None:
        self.backend = backend
        self.build = find_build(lib)
        self.version = build_version(self.build.library)


class LlamaCppTarget(FromABuild):
    name = "llama.cpp"
    catalogue = Path(__file__).with_name("faults")

    def __init__(self, backend: str = "cpu", lib: str | None = None) -> None:
        super().__init__(backend, lib)
        self._ffi = read_header(self.build.header)
        self._interface = Interface.of(self.build.header, self._ffi)
        self._models: dict[tuple[AnyModel, int], Any] = {}

    def before_fork(self) -> None:
        """Making it has read the header, and loaded no library."""
        importlib.import_module("gguf")

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        spec = model.memory_spec
        # llama.cpp rounds each cache up to 256 cells, so smaller sizes would never fill. Larger ones are needed for
        # a window-size cache that is smaller than the other, and for per-sequence caches that fill.
        menu: dict[str, tuple[Any, ...]] = {
            "n_ctx": (256, 256, 256, 256, 512, 1024),
            "n_seq_max": (3, 1, 2, 2, 3, 4),
            "n_ubatch": (32, 1, 2, 3, 4, 8, 32),
            "kv_unified": (True, True, False),
        }
        if 0 < len(spec.attention) <= _MOST_HALF_PRECISION_LAYERS:
            menu["cache_type"] = ("f32", "f32", "f32", "f32", "f16", *(("q8_0", "q8_0") if _quantisable(model) else ()))
            menu["flash_attn"] = (False, False, False, True)
        if spec.windows:
            menu["swa_full"] = (False, False, True)
        if spec.states:  # llama.cpp ignores it for an architecture that cannot roll back
            menu["n_rollback"] = (0, 0, 1, 3, 3)
        if self.backend == "cuda":
            menu["n_gpu_layers"] = (None, None, 1)
        menu |= {name: (value,) for name, value in getattr(model, "options", {}).items()}
        return Capabilities(
            ops=self._interface.ops,
            extras=self._interface.extras,
            options={name: values for name, values in menu.items() if self._interface.has_option(name)},
            limits=_LIMITS,
            preconditions=PRECONDITIONS,
            quirks=QUIRKS,
            refusals=REFUSALS,
            asks_pos_min=True,
            images=self._interface.takes_images,
            untried=(
                *self._interface.unused,
                *(name for name in ("cache_type", "flash_attn") if spec.attention and name not in menu),
            ),
            hparams=pins_of(model, self.build),
            arithmetic=arithmetic_of(model, self.backend, flash_attn=options.flash_attn),
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        if isinstance(model, Model):
            for name, value in model.architecture.llama_cpp_pins.items():
                if getattr(model.hparams, name) != value:
                    raise Unsupported(f"llama.cpp takes {name} to be {value}, whatever the model says")
        if options.cache_type == "q8_0" and not _quantisable(model):
            raise Unsupported("llama.cpp quantises a cache in blocks of 32, which do not divide this model's heads")
        for name, value in getattr(model, "options", {}).items():
            if getattr(options, name) != value:
                raise Unsupported(f"this {model.arch} selects among its keys, which needs {name}={value} to be judged")
        fields = self._interface.context_fields(options)
        loaded = self.load(model, self._offloaded(options))
        return LlamaCppSession(self._library, loaded, model.n_vocab, fields, self._interface.has_process)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        transcript = Transcript(self, case, outcome)
        CProgram(transcript, self.version, self._interface, self._offloaded(case.memory_options)).save(folder)
        return command(self.build, case)

    def _offloaded(self, options: ContextOptions) -> int:
        return 0 if self.backend == "cpu" else 999 if options.n_gpu_layers is None else options.n_gpu_layers

    @functools.cached_property
    def _library(self) -> Library:
        library = Library(self.build, self._ffi)
        if self.backend == "cuda" and not library.llama_supports_gpu_offload():
            raise UsageError(f"{self.build.library} has no GPU backend, or finds no device")
        return library

    def load(self, model: AnyModel, n_gpu_layers: int = 0) -> Any:
        """The library's own model. Raises Unsupported, with the library's reason, if it refuses the file."""
        lib = self._library
        if (model, n_gpu_layers) not in self._models:
            if len(self._models) == _MOST_MODELS:
                lib.llama_model_free(self._models.pop(next(iter(self._models))))
            params = lib.llama_model_default_params()
            params.n_gpu_layers = n_gpu_layers
            no_devices = lib.ffi.new("void *[]", 1)
            if self.backend == "cpu":
                params.devices = no_devices
            if hasattr(params, "use_mmap"):
                params.use_mmap = False
            lib.errors.clear()
            with tempfile.TemporaryDirectory() as folder:
                path = model.path if isinstance(model, GgufFile) else Path(folder, "model.gguf")
                if not isinstance(model, GgufFile):
                    model.save(path)
                loaded = lib.llama_model_load_from_file(bytes(path), params)
            if not loaded:
                raise Unsupported(f"llama.cpp does not load this {model.arch}: {lib.first_error}")
            self._models[model, n_gpu_layers] = loaded
        return self._models[model, n_gpu_layers]


def arithmetic_of(model: AnyModel, backend: str, *, flash_attn: bool) -> Arithmetic:
    # Flash attention accumulates in half precision, and GELU comes from a half-precision table.
    half = (flash_attn and bool(model.memory_spec.attention)) or "gelu" in _op_names(model) or backend == "cuda"
    return Arithmetic("f16" if half else "f32", f32_angles=True, half_sums=flash_attn, exact_halves=backend == "cpu")


def pins_of(model: AnyModel, build: Build) -> Mapping[str, Any]:
    if not isinstance(model, Model):
        return {}
    # Builds from before deepseek32 load an indexer's weights, and attend to every token.
    dense = (
        model.memory_spec.indexers and hasattr(model.hparams, "top_k") and "deepseek32" not in installed("gguf", build)
    )
    pins = {**model.architecture.llama_cpp_prefers, **model.architecture.llama_cpp_pins}
    return pins | {"top_k": NEVER_CROSSED} if dense else pins


def _quantisable(model: AnyModel) -> bool:
    return all(layer.key_width % 32 == layer.value_width % 32 == 0 for layer in model.memory_spec.attention)


@functools.lru_cache(maxsize=_MOST_MODELS)
def _op_names(model: AnyModel) -> frozenset[str]:
    return frozenset(node.op for node in Blueprint(model).plan.nodes) if isinstance(model, Model) else frozenset()
