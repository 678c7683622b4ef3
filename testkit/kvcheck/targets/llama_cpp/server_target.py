"""llama-server as a target."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.errors import Unsupported, UsageError
from kvcheck.models.catalogue import AnyModel, is_trained
from kvcheck.models.draft import draft_model
from kvcheck.models.tiny import tiny_model
from kvcheck.native.build import find_build
from kvcheck.native.version import build_version
from kvcheck.targets.llama_cpp import server
from kvcheck.targets.llama_cpp.target import arithmetic_of, pins_of
from kvcheck.targets.serving import streams
from kvcheck.targets.serving.client import Died
from kvcheck.targets.serving.protocol import Features, Options
from kvcheck.targets.serving.reproducer import Script, asked_of
from kvcheck.targets.serving.setup import options_of
from kvengine import Model

_FLAGS = {
    "n_seq_max": "--parallel",
    "n_ctx": "--ctx-size",
    "n_batch": "--batch-size",
    "n_ubatch": "--ubatch-size",
    "n_draft": "--spec-draft-n-max",
}
"""The other options are named after their flags."""
_PLAIN = "--threads 1 --threads-http 16 --fit off --no-warmup --no-webui --no-jinja --log-verbosity 4"
_DRAFTS = {
    None: "",
    "model": "--spec-type draft-simple --spec-draft-p-min 0 --spec-draft-threads 1 -ctkd f32 -ctvd f32",
    "ngram": "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
}
_CELLS = 256
"""llama.cpp rounds each cache up to a multiple of this."""


class LlamaServerTarget:
    name = "llama-server"
    isolated = True
    model_format = "gguf"
    examples = 15

    def __init__(self, backend: str = "cpu", lib: str | None = None) -> None:
        if backend not in ("cpu", "cuda"):
            raise UsageError(f"llama-server runs on the backend cpu or cuda, not {backend}")
        self.backend = backend
        self.build = find_build(lib)
        self.version = build_version(self.build.library)
        folders = (folder / place for folder in self.build.library.parents[:3] for place in (".", "bin"))
        programs = [path for folder in folders if os.access(path := folder / "llama-server", os.X_OK)]
        if not programs:
            raise UsageError(f"there is no llama-server near {self.build.library}; build with -DLLAMA_BUILD_SERVER=ON")
        self._program = programs[0]

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """None leaves the flag out."""
        spec = model.memory_spec
        lossy = bool(spec.windows or spec.states)
        menu: dict[str, Sequence[Any]] = {
            "n_seq_max": (None, 1, 1, 2, 2, 3),
            "kv_unified": (None, None, True, False),
            "n_ctx": (256, 256, 256, 512),
            "n_batch": (None, None, 32, 64),
            "n_ubatch": (None, 4, 8, 32),
            "cache_ram": (None, None, 0, 1),
            "cache_idle_slots": (None, None, False),
            "slot_prompt_similarity": (None, None, 0, 0.5),
            "cont_batching": (None, None, None, False),
            "cache_type": ("f32",) * 9 + ("f16",),
            "flash_attn": (False,) * 9 + (True,),
            "draft": (None, None, None, None, "ngram", *(["model"] * 2 if isinstance(model, Model) else [])),
            "n_draft": (3, 1, 6),
            "ctx_checkpoints": (None, *(None, 0, 1, 2) * lossy),
            "swa_full": (None, *(None, None, True) * bool(spec.windows)),
            "cache_reuse": (None, *(1, 2, 4) * _shifts_exactly(model)),
            "context_shift": (None, *(True,) * _shifts_exactly(model)),
        }
        spacings = self._has("checkpoint_every_n_tokens", "checkpoint_min_step")
        menu |= dict.fromkeys(spacings, (None, *((8, 32) * lossy)))
        return menu | dict.fromkeys(self._has("kv_unified_per_slot"), (None, None, 48, 128))

    def features(self, model: AnyModel, options: Options) -> Features:
        n_slots = options["n_seq_max"] or 4
        unified = options["n_seq_max"] is None or options["kv_unified"]
        pool = -(-options["n_ctx"] // _CELLS) * _CELLS
        share = pool if unified else -(-(pool // n_slots) // _CELLS) * _CELLS
        limit = getattr(getattr(model, "hparams", None), "n_ctx_train", share)
        capacity = min(share, options.get("kv_unified_per_slot") or share, limit)
        n_ubatch = options["n_ubatch"] or 512
        return Features(
            capacity=capacity,
            pool=pool if unified else None,
            fields=("n", "seed", "slot", "cache"),
            actions=("save_slot", "restore_slot", "erase_slot"),
            n_slots=n_slots,
            edges=[edge for edge in (n_ubatch, n_ubatch + 4, options["n_batch"] or 2048) if edge < capacity],
            events=("evictions", "restores", "rejected drafts"),
            shifts=bool(options["cache_reuse"] or options["context_shift"]),
            visible=functools.partial(server.after_shifts, n_ctx=capacity) if options["context_shift"] else tuple,
            cache_type=options["cache_type"],
            arithmetic=arithmetic_of(model, options["flash_attn"], self.backend),
            hparams=pins_of(model),
        )

    def start(self, model: AnyModel, options: Options) -> server.LlamaServer:
        if (options["cache_reuse"] or options["context_shift"]) and not _shifts_exactly(model):
            raise Unsupported("cache_reuse and context_shift are approximate, except on one attention layer")
        with tempfile.TemporaryDirectory() as folder:
            try:
                return server.LlamaServer(self._command(model, options, Path(folder)), *_manner(model))
            except Died as death:
                how, log = death.args
                if "killed" in how and (model, options) != (plain := (tiny_model("llama"), self._plain(model))):
                    self.start(*plain).close()
                    raise  # the build is sound, and aborts on this model or these options
                if "error loading model" in log:
                    reason = log.partition("error loading model")[2].splitlines()[0]
                    raise Unsupported(f"llama-server does not load this {model.arch}{reason}") from None
                raise UsageError("\n".join((f"{how}, as it started. Its log ends:", *log.splitlines()[-12:]))) from None

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model, options = case.build_model(), options_of(self, case)

        def start(options: Options) -> str:
            words = [word.removeprefix(f"{folder}{os.sep}") for word in self._command(model, options, folder)[1:]]
            return f"LlamaServer([program, *{words}], *{_manner(model)})"

        plain = {**self._plain(model), "n_seq_max": 1, "n_ctx": 2 * options["n_ctx"]}
        setup = f"import sys\n\nprogram = sys.argv[1] if sys.argv[1:] else {str(self._program)!r}\n\n\n"
        seen = f"after_shifts(text, {self.features(model, options).capacity})" if options["context_shift"] else "text"
        title = f"Written for llama-server {self.version}; an argument names another."
        return Script(title, (streams, server), setup + asked_of(start(plain), seen), start(options)).write(
            outcome, folder
        )

    def _command(self, model: AnyModel, options: Options, folder: Path) -> list[str]:
        """Saves the models that it names in `folder`."""
        path = getattr(model, "path", None)
        if path is None or Path(path).is_dir():
            model.save(path := folder / "model.gguf")
        words = [str(self._program), "--model", str(path), *_PLAIN.split()]
        words += ["--device", "none"] if self.backend == "cpu" else ["--n-gpu-layers", "999"]
        given = dict(options)
        cache_type, draft = given.pop("cache_type"), given.pop("draft")
        words += ["-ctk", cache_type, "-ctv", cache_type, "--flash-attn", "on" if given.pop("flash_attn") else "off"]
        words += _DRAFTS[draft].split()
        if draft == "model" and isinstance(model, Model):
            draft_model(model).save(folder / "draft.gguf")
            words += ["--spec-draft-model", str(folder / "draft.gguf")]
        for name, value in given.items():
            flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
            if value is not None and (draft or name != "n_draft"):
                words += [flag] if value is True else [f"--no-{flag[2:]}"] if value is False else [flag, str(value)]
        return words

    def _plain(self, model: AnyModel) -> Options:
        return {name: values[0] for name, values in self.options(model).items()}

    def _has(self, *names: str) -> list[str]:
        return [name for name in names if f"--{name.replace('_', '-')} " in _help(self._program)]


@functools.cache
def _help(program: Path) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout


def _shifts_exactly(model: AnyModel) -> bool:
    """A key of the first layer depends on its own token alone, so there a shift loses nothing."""
    spec = model.memory_spec
    one_layer = isinstance(model, Model) and len(model.layers) == len(spec.attention) == 1
    return one_layer and spec.kind == "kv" and spec.n_positions == 2**31 - 1


def _manner(model: AnyModel) -> tuple[float, bool]:
    """How long to wait for an answer, and whether the model must be held to ASCII, as a tiny one is by its weights."""
    return 45.0 if is_trained(model) else 10.0, is_trained(model) or not isinstance(model, Model)
