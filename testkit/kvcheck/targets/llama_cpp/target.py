"""The llama.cpp target. Making it reads only the header; the library is loaded by the process that opens a context."""

import functools
import importlib
import os
import re
import subprocess
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Capabilities, Case, ContextOptions, Outcome, Unsupported, UsageError
from kvcheck.ext import Options, Transcript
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
from kvcheck.targets.llama_cpp.backend import PLACING, Backend, Placement
from kvcheck.targets.llama_cpp.cache_types import arithmetic_of, require_types, type_menu
from kvcheck.targets.llama_cpp.interface import Interface
from kvcheck.targets.llama_cpp.reproducer import CProgram, command
from kvcheck.targets.llama_cpp.rpc import start_servers
from kvcheck.targets.llama_cpp.rules import PRECONDITIONS, QUIRKS, REFUSALS
from kvcheck.targets.llama_cpp.session import LlamaCppSession
from kvengine import Model

_LIMITS = {"n_ctx": 2**17, "n_seq_max": 256, "n_ubatch": 2048, "n_rollback": 64, "position": 2**31 - 2}
_MOST_MODELS = 32
_MOST_HALF_PRECISION_LAYERS = 16
"""A deeper model can magnify half-precision rounding past its tolerance, as the tiny gemma3n does."""


class FromABuild:
    """What the library's target and the server's have in common."""

    isolated = True
    model_format = "gguf"
    releases = ("9222", "llama-cpp-python-0.3.38")
    install = "micromamba create -p DIR -c conda-forge llama.cpp, and then --lib DIR"

    def __init__(self, backend: str = "cpu", lib: str | None = None, switch: str | None = None) -> None:
        """`switch` is an environment variable that turns off a part of the backend, such as GGML_VK_DISABLE_FUSION."""
        if switch is not None and not re.fullmatch(r"(GGML|LLAMA)_\w+", switch):
            raise UsageError(f"switch must be the name of a GGML_ or LLAMA_ environment variable, not {switch!r}")
        self.backend = backend.lower()
        self.build = find_build(lib)
        self.version = build_version(self.build.library)
        self._backend = Backend(self.build, self.backend, switch)
        self._places: dict[Hashable, tuple[str, ...]] = {}

    @property
    def devices(self) -> list[str]:
        return self._backend.choices()

    def switches(self) -> list[str]:
        return self._backend.switches()

    def cache_on(self, case: Case) -> tuple[str, ...]:
        return self._places.get(_placing(case.build_model(), case.context.changed()), ())

    def _note_the_cache(self, model: AnyModel, options: Options, log: str) -> None:
        """From the log of a context that has just been made."""
        if (placement := self._backend.placement(model, options)).devices:
            self._places[_placing(model, options)] = self._backend.cache_on(log, placement, options)

    def _arithmetic(self, model: AnyModel, options: Options) -> Arithmetic:
        return arithmetic_of(model, options, on_device=self.backend != "cpu")


def _placing(model: AnyModel, options: Options) -> Hashable:
    """All that decides where a cache lies."""
    usual = ContextOptions()
    return model.memory_spec, *(options.get(name, getattr(usual, name)) for name in PLACING)


class LlamaCppTarget(FromABuild):
    name = "llama.cpp"
    catalogue = Path(__file__).with_name("faults")

    def __init__(self, backend: str = "cpu", lib: str | None = None, switch: str | None = None) -> None:
        super().__init__(backend, lib, switch)
        self._ffi = read_header(self.build.header)
        self._interface = Interface.of(self.build.header, self._ffi)
        self._models: dict[tuple[AnyModel, Placement], tuple[Any, str]] = {}
        """Each with the log of its loading."""
        self._arrays: dict[Placement, tuple[Any, Any]] = {}
        """A model keeps the pointers in its parameters."""

    def before_fork(self) -> None:
        """Making it has read the header, and loaded no library."""
        importlib.import_module("gguf")

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        spec = model.memory_spec
        # llama.cpp rounds each cache up to 256 cells, so smaller sizes would never fill. Larger ones are needed for
        # a window-size cache that is smaller than the other, and for per-sequence caches that fill.
        menu: dict[str, Sequence[Any]] = {
            "n_ctx": (256, 256, 256, 256, 512, 1024),
            "n_seq_max": (3, 1, 2, 2, 3, 4),
            "n_ubatch": (32, 1, 2, 3, 4, 8, 32),
            "kv_unified": (True, True, False),
        }
        if 0 < len(spec.attention) <= _MOST_HALF_PRECISION_LAYERS:
            menu |= type_menu(model, self._interface.cache_types)
            menu["flash_attn"] = (False, False, False, True)
        if spec.windows:
            menu["swa_full"] = (False, False, True)
        if spec.states:  # llama.cpp ignores it for an architecture that cannot roll back
            menu["n_rollback"] = (0, 0, 1, 3, 3)
        menu |= self._backend.menu(model)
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
                *self._backend.lacks(),
                *(name for name in ("cache_type", "flash_attn") if spec.attention and name not in menu),
            ),
            hparams=pins_of(model, self.build),
            arithmetic=self._arithmetic(model, vars(options)),
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        if isinstance(model, Model):
            for name, value in model.architecture.llama_cpp_pins.items():
                if getattr(model.hparams, name) != value:
                    raise Unsupported(f"llama.cpp takes {name} to be {value}, whatever the model says")
        require_types(model, vars(options), self._interface.cache_types)
        for name, value in getattr(model, "options", {}).items():
            if getattr(options, name) != value:
                raise Unsupported(f"this {model.arch} selects among its keys, which needs {name}={value} to be judged")
        fields = self._interface.context_fields(options)
        loaded, loading = self.load(model, self._backend.placement(model, vars(options)))
        with self._library.logging() as log:
            session = LlamaCppSession(self._library, loaded, model.n_vocab, fields, self._interface.has_process)
        self._note_the_cache(model, vars(options), loading + "".join(log))
        return session

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        transcript = Transcript(self, case, outcome)
        placement = self._backend.placement(transcript.case.build_model(), vars(case.memory_options))
        CProgram(transcript, self.version, self._interface, placement).save(folder)
        return command(self._backend, case, folder)

    @functools.cached_property
    def _library(self) -> Library:
        if self._backend.switch:
            os.environ[self._backend.switch] = "1"
        library = Library(self.build, self._ffi)
        if self._backend.is_rpc:
            # This process never closes its end of the pipe. The servers' chatter would bury its last words.
            for address in start_servers(str(self._backend.rpc_server), os.pipe()[0], subprocess.DEVNULL):
                library.add_rpc_server(address)
        return library

    def load(self, model: AnyModel, placement: Placement) -> tuple[Any, str]:
        """The library's own model, and its log. Raises Unsupported, with the library's reason, if it refuses."""
        lib = self._library
        if (model, placement) not in self._models:
            if len(self._models) == _MOST_MODELS:
                lib.llama_model_free(self._models.pop(next(iter(self._models)))[0])
            lib.errors.clear()
            with tempfile.TemporaryDirectory() as folder, lib.logging() as log:
                path = model.path if isinstance(model, GgufFile) else Path(folder, "model.gguf")
                if not isinstance(model, GgufFile):
                    model.save(path)
                loaded = lib.llama_model_load_from_file(bytes(path), self._model_params(placement))
            if not loaded:
                raise Unsupported(f"llama.cpp does not load this {model.arch}: {lib.first_error}")
            self._models[model, placement] = loaded, "".join(line for line in log if "using device" in line)
        return self._models[model, placement]

    def _model_params(self, placement: Placement) -> Any:
        lib = self._library
        if placement not in self._arrays:
            devices = lib.ffi.new("void *[]", [*map(lib.device, placement.devices), lib.ffi.NULL])
            shares = lib.ffi.new("float[]", [*placement.tensor_split, *[0] * lib.llama_max_devices()])
            self._arrays[placement] = devices, shares
        params = lib.llama_model_default_params()
        params.devices, params.tensor_split = self._arrays[placement]
        params.n_gpu_layers = placement.n_gpu_layers
        if placement.devices:
            params.split_mode = getattr(lib, f"LLAMA_SPLIT_MODE_{placement.split_mode.upper()}")
        if hasattr(params, "use_mmap"):
            params.use_mmap = False
        return params


def pins_of(model: AnyModel, build: Build) -> Mapping[str, Any]:
    if not isinstance(model, Model):
        return {}
    # Builds from before deepseek32 load an indexer's weights, and attend to every token.
    dense = (
        model.memory_spec.indexers and hasattr(model.hparams, "top_k") and "deepseek32" not in installed("gguf", build)
    )
    pins = {**model.architecture.llama_cpp_prefers, **model.architecture.llama_cpp_pins}
    return pins | {"top_k": NEVER_CROSSED} if dense else pins
