"""llama-server as a target."""

import contextlib
import functools
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Case, Died, Features, Outcome, Unsupported, UsageError, tiny_adapter, tiny_model
from kvcheck.ext import (
    ADAPTERS,
    IMAGE_ENCODERS,
    Options,
    Reproducer,
    Seeing,
    draft_model,
    is_trained,
    options_of,
    place_for,
    write_text,
)
from kvcheck.ext.llama_cpp import coarser, installed
from kvcheck.targets.llama_cpp import rpc, server, server_prompts
from kvcheck.targets.llama_cpp.backend import PLACING, Placement
from kvcheck.targets.llama_cpp.cache_types import require_types, types_of
from kvcheck.targets.llama_cpp.server_help import Help, help_of, not_started
from kvcheck.targets.llama_cpp.server_options import (
    ADAPTER_FILES,
    flags,
    lacking,
    option_menu,
    shifts_exactly,
    types_in,
)
from kvcheck.targets.llama_cpp.server_promises import LEVERS, Promises
from kvcheck.targets.llama_cpp.server_slots import forks, slots_of
from kvcheck.targets.llama_cpp.short_program import fits_a_short_program, short_program
from kvcheck.targets.llama_cpp.target import FromABuild, LlamaCppTarget, pins_of
from kvengine import Model

_CELLS = 256
"""llama.cpp rounds each cache up to a multiple of this."""
_MOST_SLOTS = 16
"""It is started with so many threads for requests."""
_SWITCHES = {"adapter": "lora", "images": "mmproj"}
_APPROXIMATE = "cache_reuse and context_shift are approximate, except on one attention layer"
_REFUSAL = r"(?:error loading model|llama_init_from_model): (.*(?:not implemented|not support|requires).*)"


class LlamaServerTarget(FromABuild):
    name = "llama-server"
    catalogue = Path(__file__).with_name("server_faults")
    examples = 15

    def __init__(self, backend: str = "cpu", lib: str | None = None, switch: str | None = None) -> None:
        super().__init__(backend, lib, switch)
        if (program := self.build.program("llama-server")) is None:
            raise UsageError(f"there is no llama-server near {self.build.library}; build with -DLLAMA_BUILD_SERVER=ON")
        self._program = program

    @property
    def _help(self) -> Help:
        return help_of(self._program)

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        menu = {**option_menu(self._help, model), **dict.fromkeys(PLACING, (None,)), **self._backend.menu(model)}
        # Our encoder feeds the first layer alone, as Qwen3.5's does. A build that knows no such model crashes on it.
        is_too_old = model.arch == "qwen3vl" and "qwen35" not in installed("gguf", self.build)
        return menu | {"mmproj": (False,)} if is_too_old and "mmproj" in menu else menu

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        n_slots = min(n_requests, _MOST_SLOTS)
        return {
            "n_ctx": (-(-n_tokens // _CELLS) * _CELLS * 2,),
            "n_seq_max": (n_slots,),
            "kv_unified": (True, False) if n_slots <= 2 else (True,),
            "n_batch": (None, 512),
            "n_ubatch": (None, None, 128),
            "cache_type": ("f32",),
            "cache_type_v": (None,),
            "flash_attn": (False,),
            "kv_unified_per_slot": (None,),
            **dict.fromkeys(("checkpoint_every_n_tokens", "checkpoint_min_step"), (None, 128, 256)),
        }

    def features(self, model: AnyModel, options: Options) -> Features:
        slots = slots_of(self._program, model, options)
        capacity = min(slots.capacity, _trained_length(model) or slots.capacity)
        n_ubatch = options["n_ubatch"] or 512
        # Checkpoints are taken a micro-batch and 4 tokens before a prompt's end; in older builds, only past 64 tokens.
        checkpoints = (n_ubatch + 4, 64, 64) if model.memory_spec.kind not in ("kv", "sparse") else ()
        shifts = bool(options["cache_reuse"] or options["context_shift"])
        switches = {field: name for field, name in _SWITCHES.items() if True in self.options(model).get(name, ())}
        switched_on = [field for field, name in switches.items() if options[name]]
        image_sizes = IMAGE_ENCODERS[model.arch].n_tokens if "images" in switches else range(1)
        return Features(
            capacity=capacity,
            pool=-(-options["n_ctx"] // _CELLS) * _CELLS if slots.are_unified else None,
            fields=(
                "seed",
                "slot",
                "cache",
                *switched_on,
                *(["n"] if forks(self._program, options["n_seq_max"]) else []),
            ),
            actions=("save_slot", "restore_slot", "erase_slot"),
            n_slots=slots.count,
            edges=[edge for edge in (n_ubatch, *checkpoints, options["n_batch"] or 2048) if edge < capacity],
            events=("hits", "evictions", "restores", "rejected drafts"),
            promises=[] if switched_on else [*Promises(model, options, self._help)],
            levers={name: values for name, values in LEVERS.items() if len(self.options(model).get(name, ())) > 1},
            shifts=shifts,
            approximate=_APPROXIMATE if shifts and not shifts_exactly(model) else "",
            switches=switches,
            applies_adapters=True,
            least_image_size=image_sizes[0],
            image_size=image_sizes[-1],
            chats=bool(options.get("jinja")),
            visible=functools.partial(server.after_shifts, n_ctx=capacity) if options["context_shift"] else tuple,
            cache_type=coarser(*types_of(options)),
            arithmetic=self._arithmetic(model, options),
            hparams=pins_of(model, self.build),
            untried=[
                *lacking(self._help, model),
                *([] if forks(self._program, 2) else ["n_cmpl (not in this build)"]),
                *self._backend.lacks(),
            ],
        )

    def start(self, model: AnyModel, options: Options) -> server.LlamaServer:
        require_types(model, options, types_in(self._help))
        folder = place_for(model, "llama-server")
        _save(model, options, folder)
        program = self._backend.command(str(self._program), rpc_script=(sys.executable, "-IS", rpc.__file__))
        try:
            started = server.LlamaServer(shlex.join(program), **self._arguments(model, options), cwd=folder)
        except Died as death:
            raise self._why_not(model, options, death) from None
        with contextlib.ExitStack() as unless_sound:
            unless_sound.callback(started.close)
            self._note_the_cache(model, options, started.log())
            unless_sound.pop_all()
        return started

    def _why_not(self, model: AnyModel, options: Options, death: Died) -> Exception:
        """Whether a server that did not start is the fault of the case, the engine or the set-up."""
        how, log = death.how, death.log
        if refusal := re.search(_REFUSAL, log):
            return Unsupported(f"llama-server does not take these options: {refusal[1]}")
        if how.endswith("status 1"):  # it may exit before its log is written, so ask its library about the model
            LlamaCppTarget(lib=str(self.build.library)).load(model, Placement())
        plain = tiny_model("llama"), self._defaults(model)
        if "killed" in how and (model, options) != plain:
            self.start(*plain).close()
            return death  # the build is sound, and aborts on this model or these options
        return not_started(how, log)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model, options = case.build_model(), options_of(self, case)
        _save(model, options, folder)
        plain = {**self._defaults(model), "n_seq_max": 1, "n_ctx": 2 * options["n_ctx"]}
        plain |= {name: options[name] for name in _SWITCHES.values() if name in options}
        if outcome.failure and outcome.failure.by_own_route:
            plain = dict(options)  # it must round alike
        own, plainly = self._arguments(model, options), self._arguments(model, plain)
        shifts_at = self.features(model, options).capacity if options["context_shift"] else 0
        title = f"Written for llama-server {self.version}, which it takes from $LLAMA_SERVER."
        if fits_a_short_program(outcome) and not any(map(options.get, ("lora", "mmproj", "jinja"))):
            text = short_program(
                outcome,
                title=f"{title} It fails if the fault shows.",
                model=own["model"],
                flags=own["flags"],
                plain_flags=plainly["flags"],
                fixed=server.fixed_fields(ascii_only=own["ascii_only"]),
                shifts_at=shifts_at,
            )
            write_text(folder / "reproduce.py", text)
        else:
            seen = f"after_shifts(text, {shifts_at})" if shifts_at else "text"
            Reproducer(
                title=title,
                modules=(server_prompts, server),
                setup='program = os.environ.get("LLAMA_SERVER", "llama-server")',
                start=f"LlamaServer(program, **{own})",
                uncached=f"first_logprobs(LlamaServer(program, **{plainly}), {seen}, like)",
            ).write(outcome, folder)
        program = shlex.join(self._backend.reproducers_command(str(self._program), folder))
        return f"LLAMA_SERVER={shlex.quote(program)} python reproduce.py"

    def command_line(self, case: Case) -> str:
        arguments = self._arguments(case.build_model(), options_of(self, case))
        return f"llama-server --model {shlex.quote(arguments['model'])} {arguments['flags']}"

    def _arguments(self, model: AnyModel, options: Options) -> dict[str, Any]:
        """A tiny model's weights hold it to ASCII. That includes NUL, which a prompt with images cannot spell."""
        return {
            "model": "seeing.gguf" if options.get("mmproj") else _file_of(model) or "model.gguf",
            "flags": " ".join(flags(self._help, options, self._backend.placement(model, options))),
            "ascii_only": is_trained(model) or not isinstance(model, Model) or bool(options.get("mmproj")),
            **({"adapters": ADAPTERS} if options.get("lora") else {}),
            **({"chats": True} if options.get("jinja") else {}),
        }

    def _defaults(self, model: AnyModel) -> Options:
        return {name: values[0] for name, values in self.options(model).items()}


def _trained_length(model: AnyModel) -> int | None:
    """The server gives a slot no more than this."""
    return model.hparams.n_ctx_train if isinstance(model, Model) else getattr(model, "n_ctx_train", None)


def _file_of(model: AnyModel) -> str | None:
    path = getattr(model, "path", None)
    return str(Path(path).resolve()) if path and Path(path).is_file() else None


def _save(model: AnyModel, options: Options, folder: Path) -> None:
    if not _file_of(model) and not (folder / "model.gguf").exists():
        model.save(folder / "model.gguf")
    if options["draft"] == "model" and not (folder / "draft.gguf").exists():
        draft_model(model).save(folder / "draft.gguf")
    if not isinstance(model, Model):
        return
    if options.get("mmproj") and not (folder / "seeing.gguf").exists():
        Seeing.of(model).save(folder / "seeing.gguf")
    for seed, name in enumerate(ADAPTER_FILES if options.get("lora") else ()):
        if not (folder / name).exists():
            tiny_adapter(model, seed).save(folder / name)
