"""mistral.rs as a target. The library is imported when the first case runs."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, Unsupported, tiny_adapter
from kvcheck.ext import (
    ADAPTERS,
    IMAGE_ENCODERS,
    Client,
    Letters,
    Options,
    Promise,
    Reproducer,
    Seeing,
    Source,
    WithTwin,
    most_left_by,
    options_of,
    place_for,
)
from kvengine import Model, ModelError

_ENVIRONMENT = {"MISTRALRS_CPU_KV_F32": "1", "RAYON_NUM_THREADS": "1", "RUST_LOG": "off", "HF_HUB_OFFLINE": "1"}
"""By default its cache is f16, whose rounding would hide small faults."""
_SWITCHES = {"adapter": "lora", "images": "vision"}
_NO_IMAGES = "images (only gemma3 has an encoder)"
_NO_ADAPTERS = "adapters (Which.Lora does not load gemma3)"
_ENCODER = IMAGE_ENCODERS["gemma3"]


class MistralRsTarget:
    name = "mistral.rs"
    distribution = "mistralrs"
    releases = ("0.9.5",)
    install = "pip install '.[mistral-rs]', in a clone of kvcheck"
    catalogue = Path(__file__).with_name("faults")
    model_format = "hf"
    devices = ("cpu",)
    isolated = True
    examples = 12

    def __init__(self) -> None:
        os.environ.update(_ENVIRONMENT)

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        is_exact, is_gemma3 = isinstance(model, Model), model.arch == "gemma3"
        return {
            "n_ctx": (64, 32, 128),  # it has no limit of its own: this only bounds the requests that are drawn
            "n_seq_max": (32, 32, 1, 2, 3),
            "prefix_cache_n": (16, 16, 16, 1, 0),
            "lora": (False, False, True) if is_exact and not is_gemma3 else (False,),
            "one_alias": (False, True),
            "vision": (False, False, True) if is_exact and is_gemma3 else (False,),
        }

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,)}

    def features(self, model: AnyModel, options: Options) -> Features:
        fields = ["n", "images", "cache"] if options["vision"] else ["seed", "n"]  # a sample may be an image's mark
        return Features(
            capacity=options["n_ctx"],
            fields=[*fields, "adapter"] if options["lora"] else fields,
            n_slots=min(options["n_seq_max"], 3),
            events=("hits",) if options["prefix_cache_n"] else (),
            promises=[Promise("it keeps its latest answers", functools.partial(_promised, model, options))],
            levers={"prefix_cache_n": (64,)},
            arithmetic=Arithmetic(f32_angles=True),
            switches={field: name for field, name in _SWITCHES.items() if True in self.options(model)[name]},
            applies_adapters=True,
            least_image_size=_ENCODER.n_tokens[0],
            image_size=_ENCODER.n_tokens[-1],
            untried=(
                "paged attention (it needs a GPU)",
                "an f16 cache",
                "drafts",
                _NO_IMAGES if model.arch != "gemma3" else _NO_ADAPTERS,
            ),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        if refusal := _first_refusal(model):
            raise Unsupported(f"mistral.rs fails on this {model.arch} with nothing in its cache: {refusal}")
        server = _started(model, _arguments(model, options))
        if options["vision"]:
            return WithTwin(server, lambda: _started(model, _twins_arguments(model, options)))
        return server

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.mistral_rs import server

        model, options = case.build_model(), options_of(self, case)
        _save(model, arguments := _arguments(model, options), folder / "model")
        start = f"MistralRsServer('model', **{arguments})"
        if options["vision"]:
            start = f"WithTwin({start}, lambda: MistralRsServer('model', **{_twins_arguments(model, options)}))"
        return Reproducer(
            title="Written for mistral.rs.",
            environment=_ENVIRONMENT,
            modules=(server,),
            start=start,
            has_threads=True,
        ).write(outcome, folder)


def _started(model: AnyModel, arguments: Mapping[str, Any]) -> Server:
    from kvcheck.targets.mistral_rs.server import MistralRsServer

    # It outlasts the start, because an adapter may be loaded later.
    temporary = str(place_for(model, "mistral.rs with marks" if "marks" in arguments else "mistral.rs"))
    try:
        _save(model, arguments, folder := Path(temporary, "model"))
        return MistralRsServer(str(folder), **arguments)
    except (ModelError, ValueError) as error:
        reason = str(error).splitlines()[0].replace(temporary, "")
        raise Unsupported(f"mistral.rs does not load this {model.arch}: {reason}") from None


@functools.lru_cache(maxsize=32)
def _first_refusal(model: AnyModel) -> str | None:
    """It loads some models whose shapes it cannot compute with."""
    with contextlib.closing(_started(model, {})) as server:
        client = Client(server)
        client.request("a", (1,))
        client.wait()
    return client.answers["a"].refusal


def _save(model: AnyModel, arguments: Mapping[str, Any], folder: Path) -> None:
    from kvcheck.targets.mistral_rs.server import TEMPLATE

    marks = arguments.get("marks", {})
    if not folder.exists():
        (Seeing.of(model) if marks and isinstance(model, Model) else model).save(folder)
        Letters(marks).write_tokenizer(folder, model.n_vocab, TEMPLATE)
    for name in arguments.get("adapters", ()):
        if not (folder / name).exists():
            _save_adapter(model, name, folder / name)


def _save_adapter(model: AnyModel, name: str, folder: Path) -> None:
    """A request cannot give a scale, so that is in the adapter's config."""
    if not isinstance(model, Model):
        raise ModelError("only an exact architecture has adapters")
    seed, scale = ADAPTERS[name]
    tiny_adapter(model, seed).save(folder)
    config = json.loads((path := folder / "adapter_config.json").read_bytes())
    path.write_text(json.dumps(config | {"lora_alpha": scale * config["r"]}), encoding="utf-8")


def _arguments(model: AnyModel, options: Options) -> dict[str, Any]:
    arguments = {"max_seqs": options["n_seq_max"], "prefix_cache_n": options["prefix_cache_n"]}
    if options["lora"]:
        arguments |= {"adapters": [*ADAPTERS], "one_alias": options["one_alias"]}
    if options["vision"]:
        arguments["marks"] = _marks(model)
    return arguments


def _twins_arguments(model: AnyModel, options: Options) -> dict[str, Any]:
    return _arguments(model, options) | {"prefix_cache_n": 0}


def _marks(model: AnyModel) -> dict[int, str]:
    if not isinstance(model, Model) or model.arch != "gemma3":
        raise Unsupported("only gemma3 has an image encoder that mistral.rs loads")
    try:
        tokenizer = Seeing.of(model).text.tokenizer
    except ModelError as error:
        raise Unsupported(str(error)) from None
    assert tokenizer is not None
    return {tokenizer.tokens.index(mark): mark for mark in _ENCODER.marks}


def _promised(model: AnyModel, options: Options, source: Source) -> int:
    """It has an entry for each request's whole text. A state or a window cannot be rewound.

    It takes nothing if some entry covers the whole prompt, as it would then have no token to compute.
    """
    prompt = source.query.prompt
    is_covered = any(most_left_by(each, source.query) >= len(prompt) for each in source.all_requests)
    if is_covered or sum(each.query.n for each in source.requests_since) >= options["prefix_cache_n"]:
        return 0
    return source.n_shared if source.goes_on or model.memory_spec.kind == "kv" else 0
