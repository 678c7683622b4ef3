"""The options of llama-server that touch its cache, and a build's flags for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvcheck import AnyModel
from kvcheck.ext import IMAGE_ENCODERS, Options, is_trained
from kvcheck.ext.llama_cpp import FINE
from kvcheck.targets.llama_cpp.backend import PLACING, Placement
from kvcheck.targets.llama_cpp.cache_types import flashes, type_menu, types_of
from kvcheck.targets.llama_cpp.server_help import Help
from kvengine import Model

_SPELLINGS = {
    "n_seq_max": ("--parallel",),
    "n_ctx": ("--ctx-size",),
    "n_batch": ("--batch-size",),
    "n_ubatch": ("--ubatch-size",),
    "cache_type": ("-ctk",),
    "cache_type_v": ("-ctv",),
    "draft": ("-md",),
    "n_draft": ("--spec-draft-n-max", "--draft-max"),
    "ctx_checkpoints": ("--ctx-checkpoints", "--swa-checkpoints"),
    "context_shift": ("--context-shift", "--no-context-shift"),
}
"""The other options are named after their flags."""
_WRITTEN_APART = (
    "cache_type",
    "cache_type_v",
    "flash_attn",
    "context_shift",
    "draft",
    "lora",
    "mmproj",
    "jinja",
    *PLACING,
)
_ALWAYS = {"--threads": 1, "--threads-http": 16, "--fit": "off", "--warmup": False, "--webui": False}
_DRAFTS: Mapping[str | None, dict[str, Any]] = {
    None: {},
    "mtp": {"--draft-p-min": 0, "-ctkd": "f32", "-ctvd": "f32"},
    "model": {"-md": "draft.gguf", "--draft-p-min": 0, "-td": 1, "-ctkd": "f32", "-ctvd": "f32"},
    "ngram": {f"--spec-ngram{kind}-size-{which}": n for kind in ("-simple", "") for which, n in (("n", 2), ("m", 3))},
}
"""Of these and of `_ALWAYS`, a build gets the flags that it has."""
_SPEC_TYPES = {"model": "draft-simple", "ngram": "ngram-simple", "mtp": "draft-mtp"}
_USUAL_VOCABULARY = 288
"""With room for the tokens of chats and images."""
ADAPTER_FILES = ("adapter-0.gguf", "adapter-1.gguf")


def all_options(help: Help, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """Those of any build. None leaves the flag out."""
    spec, exact = model.memory_spec, shifts_exactly(model)
    lossy = bool(spec.windows or spec.states)
    ngram_drafts = ("ngram",) if help.spelling(*_DRAFTS["ngram"]) else ()
    model_drafts = ("model", "model") if isinstance(model, Model) else ()
    has_head = getattr(model, "n_draft_layers", 0) and help.says("--spec-type", f"({_SPEC_TYPES['mtp']})")
    is_tiny = isinstance(model, Model) and not is_trained(model) and model.n_vocab >= _USUAL_VOCABULARY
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
        **_types(help, model),
        "flash_attn": (False,) * 9 + (True,),
        "draft": (None, None, None, None, None, *ngram_drafts, *model_drafts, *["mtp"] * (4 if has_head else 0)),
        "n_draft": (3, 1, 6),
        "ctx_checkpoints": (None, None, None, 0, 1, 2) if lossy else (None,),
        "swa_full": (None, None, None, True) if spec.windows else (None,),
        "cache_reuse": (None, 1, 2, 4) if exact else (None,) * 11 + (1,),  # where their logits cannot be judged
        "context_shift": (None, True) if exact else (None,) * 11 + (True,),
        "checkpoint_every_n_tokens": (None, 8, 32) if lossy else (None,),
        "checkpoint_min_step": (None, 8, 32) if lossy else (None,),
        "kv_unified_per_slot": (None, None, 48, 128),
        "lora": (False, False, False, True) if is_tiny else (False,),
        "mmproj": (False, False, False, True) if is_tiny and model.arch in IMAGE_ENCODERS else (False,),
        "jinja": (False, False, False, True) if is_tiny else (False,),
    }


def option_menu(help: Help, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    return {name: values for name, values in all_options(help, model).items() if help.spelling(*_spellings(name))}


def lacking(help: Help, model: AnyModel) -> list[str]:
    """What would be drawn for this model, if the build had it."""
    drawn = [name for name, values in all_options(help, model).items() if len(values) > 1]
    names = [name for name in drawn if not help.spelling(*_spellings(name))]
    names += [] if help.spelling(*_DRAFTS["ngram"]) else ["drafts by ngram"]
    return [f"{name} (not in this build)" for name in names]


def shifts_exactly(model: AnyModel) -> bool:
    """A key of the first layer depends on its own token alone, so there a shift loses nothing."""
    spec = model.memory_spec
    one_layer = isinstance(model, Model) and len(model.layers) == len(spec.attention) == 1
    return one_layer and spec.kind == "kv" and not spec.patch_width and spec.n_positions == 2**31 - 1


def types_in(help: Help) -> list[str]:
    return (help.says("-ctk", r"allowed values: ([\w, ]+)") or "f32, f16").replace(",", " ").split()


def _types(help: Help, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """A server's cases are few, and rounding hides much, so most get f32. Trained weights magnify the rounding."""
    menu = type_menu(model, [name for name in types_in(help) if name in FINE or not is_trained(model)])
    return {name: [values[0]] * len(values) + [*values] for name, values in menu.items()}


def flags(help: Help, options: Options, placement: Placement) -> list[str]:
    draft, devices = options.get("draft"), ",".join(placement.devices) or "none"
    values: dict[str, Any] = dict(zip(("-ctk", "-ctv"), types_of(options), strict=True))
    values["--flash-attn"] = flashes(options)
    values["--context-shift"] = bool(options.get("context_shift"))  # some builds shift unless told not to
    for name, value in options.items():
        if name not in _WRITTEN_APART and (draft or name != "n_draft"):
            values[help.spelling(*_spellings(name)) or name] = value
    values["--spec-type"] = help.says("--spec-type", f"({_SPEC_TYPES[draft]})") if draft else None
    values |= _DRAFTS[draft] | _ALWAYS
    # Where the levels are listed, the library's own words may need this one.
    values |= {"--log-verbosity": help.says("--log-verbosity", r"- (4):")}
    values |= {"--device": devices, "-devd": devices if draft == "model" else None}
    if placement.devices:
        values |= {"--n-gpu-layers": placement.n_gpu_layers, "--split-mode": placement.split_mode}
        values["--tensor-split"] = ",".join(map(str, placement.tensor_split)) or None
        values["--kv-offload"] = False if options["kv_offload"] is False else None
    values["--jinja"] = bool(options.get("jinja"))
    if options.get("mmproj"):
        values |= {"--mmproj": "mmproj-seeing.gguf", "--image-min-tokens": 1, "--image-max-tokens": 16}
        values["--mmproj-offload"] = False
    words = [word for flag, value in values.items() for word in _words(help, flag, value)]
    return words + _adapter_flags(help) if options.get("lora") else words


def _adapter_flags(help: Help) -> list[str]:
    """Each request names its own."""
    lists = [",".join(ADAPTER_FILES)] if help.says("--lora", "(comma)") else ADAPTER_FILES
    return [word for each in lists for word in ("--lora", each)]


def _words(help: Help, flag: str, value: Any) -> Iterator[str]:
    """Where a build has only one of a flag and its opposite, the other is its default."""
    if isinstance(value, bool) and help.spelling(flag) and help.takes_a_value(flag):
        value = "on" if value else "off"
    if value is False:
        flag = f"--no-{flag.removeprefix('--')}"
    if value is not None and help.spelling(flag):
        yield flag
        if not isinstance(value, bool):
            yield str(value)


def _spellings(name: str) -> tuple[str, ...]:
    return _SPELLINGS.get(name, ("--" + name.replace("_", "-"),))
