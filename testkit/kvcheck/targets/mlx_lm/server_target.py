"""mlx-lm's server as a target. The library is imported when the first case runs."""

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, Unsupported
from kvcheck.ext import Options, Promise, Reproducer, Source, WithTwin, options_of, place_for
from kvcheck.targets.mlx_lm.server_files import save
from kvcheck.targets.mlx_lm.session import dialect_for
from kvcheck.targets.mlx_lm.target import REQUIRED, MlxLm, loaded
from kvengine import Model

_SETUP = "mx.set_default_device(mx.{device})\nmx.disable_compile()"
_SWITCHES = {"adapter": "lora", "images": "vision"}
_TAKE_EMBEDDINGS = ("llama", "gemma3", "lfm2")
_LAST_MARK = 262
_ENTRIES_OF_A_CHAT = 4
"""After its system message, before its reasoning, before its last token, and after its answer."""


class MlxServerTarget(MlxLm):
    name = "mlx-lm-server"
    catalogue = Path(__file__).with_name("server_faults")
    examples = 5
    replaces = ("the tokenizer", "the image encoder", "the generator's wait for requests")

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        drafts = isinstance(model, Model) and not model.memory_spec.states  # it refuses to draft for a state
        return {
            "n_ctx": (48,),  # it has no limit of its own: this only bounds the requests that are drawn
            "prompt_cache_size": (10, 1, 2, 3),
            "prompt_cache_bytes": (None, None, None, 300_000),
            "prefill_step_size": (2048, 2048, 4, 8),
            "decode_concurrency": (32, 32, 1, 2),
            "prompt_concurrency": (8, 8, 1, 2),
            "n_draft": (0, 0, 0, 0, 1, 3) if drafts else (0,),
            "n_system": (0, 0, 3, 10),
            "thinking": (False, True),
            "lora": (False,) if _why_no_adapters(model) else (False, False, True),
            "names_model": (True, True, True, False),
            "vision": (False,) if _why_no_images(model) else (False, False, True),
        }

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,), "prefill_step_size": (2048, 512, 256), "decode_concurrency": (32, 64)}

    def features(self, model: AnyModel, options: Options) -> Features:
        switches = {field: name for field, name in _SWITCHES.items() if True in self.options(model)[name]}
        switched_on = [field for field, name in _SWITCHES.items() if options[name]]
        reasons = {
            "adapters": _why_no_adapters(model),
            "images": _why_no_images(model),
            "drafts with images": "" if _why_no_images(model) else "it refuses them",
        }
        return Features(
            capacity=options["n_ctx"],
            fields=("seed", *switched_on, *(["cache"] if options["vision"] else [])),
            edges=[edge for edge in (options["prefill_step_size"], options["n_system"]) if edge],
            events=("hits", "evictions"),
            promises=[Promise("it keeps its latest answers", functools.partial(_promised, model, options))],
            levers={"prompt_cache_size": (64,), "prompt_cache_bytes": (None,), "n_draft": (0,)},
            arithmetic=Arithmetic(f32_angles=True),
            hparams=REQUIRED.get(model.arch, {}),
            switches=switches,
            applies_adapters=True,
            least_image_size=3,
            image_size=6,
            untried=[f"{what} ({reason})" for what, reason in reasons.items() if reason],
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        self._import()
        from kvcheck.targets.mlx_lm.server import MlxServer

        if options["vision"] and (reason := _why_no_images(model)):
            raise Unsupported(f"no images can be sent: {reason}")
        if options["lora"] and (reason := _why_no_adapters(model)):
            raise Unsupported(f"no adapter can be applied: {reason}")
        options = _as_served(options)
        loaded(model, self.backend)  # this says why, if it cannot be served
        save(model, options, dialect_for(model, self.backend), folder := place_for(model, "mlx-lm-server"))
        if options["vision"]:
            return WithTwin(MlxServer(folder, options), lambda: MlxServer(folder, _twins(options)))
        return MlxServer(folder, options)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.mlx_lm import provider, server

        model, options = case.build_model(), _as_served(options_of(self, case))
        save(model, options, dialect_for(model, self.backend), folder)
        start, uncached = f"MlxServer(Path(), {options})", "cacheless(Path(), text, like)"
        if options["vision"]:
            start, uncached = f"WithTwin({start}, lambda: MlxServer(Path(), {_twins(options)}))", ""
        return Reproducer(
            title=f"Written for mlx-lm {self.version}.",
            modules=(provider, server),
            setup=_SETUP.format(device=self.backend),
            start=start,
            uncached=uncached,
        ).write(outcome, folder)


def _why_no_adapters(model: AnyModel) -> str:
    if not isinstance(model, Model):
        return "only an exact architecture has them"
    return "it folds multipliers into this model's weights" if model.arch == "falcon-h1" else ""


def _why_no_images(model: AnyModel) -> str:
    if not isinstance(model, Model) or model.arch not in _TAKE_EMBEDDINGS or model.n_vocab <= _LAST_MARK:
        return f"they are sent only to {', '.join(_TAKE_EMBEDDINGS)}, with room for their marks"
    if not _has_processors():
        return "not in this release"
    return "" if importlib.util.find_spec("PIL") else "it needs pillow"


@functools.cache
def _has_processors() -> bool:
    """Without the seconds that an import takes."""
    package = importlib.util.find_spec("mlx_lm")
    return package is not None and Path(str(package.origin)).with_name("processors").is_dir()


def _as_served(options: Options) -> Options:
    return {**options, "n_draft": 0} if options["vision"] else options


def _twins(options: Options) -> Options:
    return {**options, "prompt_cache_size": 0, "prefill_step_size": 2048}


def _promised(model: AnyModel, options: Options, source: Source) -> int:
    """`LRUPromptCache` has an entry for each request's whole text. It trims one only if no layer has lost a token."""
    is_trimmable = model.memory_spec.kind == "kv"
    n_rivals = len(source.since) * (1 if is_trimmable else 2)  # there, the entry for a prompt stays beside it
    if options["n_system"]:  # an answer may have to make room for older segments
        n_rivals = _ENTRIES_OF_A_CHAT * len(source.all_requests) - 1
    is_kept = options["prompt_cache_bytes"] is None and n_rivals < options["prompt_cache_size"]
    if not is_kept or any(each.aborted for each in source.all_requests):  # one of those may be filed at any time
        return 0
    text, prompt = source.earlier.text(), source.query.prompt
    goes_on = len(prompt) > len(text) and prompt[: len(text)] == text
    return source.n_shared if goes_on or is_trimmable else 0
