"""The options of llama-server that touch its cache, and the flags for them."""

import functools
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel
from kvcheck.ext import Options
from kvengine import Model

_FLAGS = {
    "n_seq_max": "--parallel",
    "n_ctx": "--ctx-size",
    "n_batch": "--batch-size",
    "n_ubatch": "--ubatch-size",
    "n_draft": "--spec-draft-n-max",
}
"""The other options are named after their flags."""
_ALWAYS = "--threads 1 --threads-http 16 --fit off --no-warmup --no-webui --no-jinja --log-verbosity 4"
_DRAFTS = {
    None: "",
    "model": "--spec-type draft-simple -md draft.gguf --spec-draft-p-min 0 -td 1 -ctkd f32 -ctvd f32",
    "ngram": "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
}


def option_menu(program: Path, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """None leaves the flag out."""
    spec, exact = model.memory_spec, shifts_exactly(model)
    lossy = bool(spec.windows or spec.states)
    model_drafts = ("model", "model") if isinstance(model, Model) else ()
    in_some_builds = {
        "checkpoint_every_n_tokens": (None, 8, 32) if lossy else (None,),
        "checkpoint_min_step": (None, 8, 32) if lossy else (None,),
        "kv_unified_per_slot": (None, None, 48, 128),
    }
    return {
        "n_seq_max": (None, 1, 1, 2, 2, 3),
        "kv_unified": (None, None, True, False),
        "n_ctx": (256, 256, 256, 512),
        "n_batch": (None, None, None, 16, 64),
        "n_ubatch": (None, None, 4, 8, 32),
        "cache_ram": (None, None, 0, 1),
        "cache_idle_slots": (None, None, False),
        "slot_prompt_similarity": (None, None, 0, 0.5),
        "cont_batching": (None, None, None, False),
        "cache_type": ("f32",) * 9 + ("f16",),
        "flash_attn": (False,) * 9 + (True,),
        "draft": (None, None, None, None, None, "ngram", *model_drafts),
        "n_draft": (3, 1, 6),
        "ctx_checkpoints": (None, None, None, 0, 1, 2) if lossy else (None,),
        "swa_full": (None, None, None, True) if spec.windows else (None,),
        "cache_reuse": (None, 1, 2, 4) if exact else (None,),
        "context_shift": (None, True) if exact else (None,),
        **{name: values for name, values in in_some_builds.items() if f"{_flag(name)} " in _help(program)},
    }


def shifts_exactly(model: AnyModel) -> bool:
    """A key of the first layer depends on its own token alone, so there a shift loses nothing."""
    spec = model.memory_spec
    one_layer = isinstance(model, Model) and len(model.layers) == len(spec.attention) == 1
    return one_layer and spec.kind == "kv" and not spec.patch_width and spec.n_positions == 2**31 - 1


def flags(options: Options) -> list[str]:
    rest = dict(options)
    cache_type, draft = rest.pop("cache_type"), rest.pop("draft")
    words = ["-ctk", cache_type, "-ctv", cache_type, "--flash-attn", "on" if rest.pop("flash_attn") else "off"]
    for name, value in rest.items():
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no_{name}"))
        elif value is not None and (draft or name != "n_draft"):
            words += [_flag(name), str(value)]
    return [*words, *_DRAFTS[draft].split(), *_ALWAYS.split()]


def _flag(name: str) -> str:
    return _FLAGS.get(name, "--" + name.replace("_", "-"))


@functools.cache
def _help(program: Path) -> str:
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
