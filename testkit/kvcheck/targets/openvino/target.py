"""OpenVINO GenAI as a target. The library is imported when the first case runs."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Request, Server, Unsupported, tiny_adapter
from kvcheck.ext import (
    ADAPTERS,
    IMAGE_ENCODERS,
    Exporter,
    Options,
    Reproducer,
    Seeing,
    WithTwin,
    adapted,
    draft_model,
    options_of,
    place_for,
)
from kvengine import Model, ModelError

_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_BLOCK = 32
"""Tokens, on the CPU."""
_PRECISIONS = {"f32": "f32", "f16": "f16", "q8_0": "u8"}
_MOST_COMPLETIONS = 3
_NO_CAP = {"score_cap": 1e6}
"""An export leaves the scores uncapped."""
_SWITCHES = {"adapter": "lora", "images": "vision"}
_IMAGE_SIZE = IMAGE_ENCODERS["gemma3"].n_tokens[0] + 4
"""It puts two line breaks on each side."""


def _export(source: Path, folder: Path) -> None:
    from optimum.exporters.openvino import main_export

    sees = "vision_config" in json.loads((source / "config.json").read_bytes())
    main_export(
        str(source), folder, task="image-text-to-text" if sees else "text-generation-with-past", convert_tokenizer=True
    )
    if sees:  # the export leaves it out, and the engine would then scale images to a size of its own
        shutil.copy(source / "preprocessor_config.json", folder)


class OpenVinoTarget:
    name = "openvino"
    distribution = "openvino-genai"
    releases = ("2026.4.1.0",)
    install = "pip install '.[openvino]', in a clone of kvcheck"
    catalogue = Path(__file__).with_name("faults")
    exporter = Exporter(_export, ("optimum-intel", "openvino", "transformers"))
    model_format = "hf"
    devices = ("cpu",)
    isolated = True
    examples = 3

    def __init__(self) -> None:
        os.environ.update(_NO_TELEMETRY)

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """The default batch is small, because a hit shows only in the number of steps."""
        has_a_draft = isinstance(model, Model) and model.tokenizer  # it compares the two models' tokenizers
        menu: dict[str, Sequence[Any]] = {
            "n_ctx": (96, 64, 160),
            "num_kv_blocks": (0, 0, 2, 3, 4, 6, 16),  # with 0, the pool grows as it is needed
            "n_batch": (16, 16, 5, 32, 33, 256),
            "n_seq_max": (256, 256, 3, 4),
            "enable_prefix_caching": (True, True, True, False),
            "dynamic_split_fuse": (True, True, False),
            "cache_type": ("f32", "f32", "f32", "f32", "f16", "q8_0"),
            "draft": ("none", "none", "none", "model", "lookup") if has_a_draft else ("none", "lookup"),
            "n_draft": (2, 1, 4),
            "lora": (False, False, False, True) if isinstance(model, Model) else (False,),
            "vision": (False, False, False, True) if isinstance(model, Model) and model.arch == "gemma3" else (False,),
        }
        if model.memory_spec.states:
            menu["cache_interval_multiplier"] = (1, 1, 2)
        return menu

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,), "num_kv_blocks": (0, n_tokens // _BLOCK + 1), "n_batch": (256, 100)}

    def features(self, model: AnyModel, options: Options) -> Features:
        pool, drafts = options["num_kv_blocks"] * _BLOCK, _draft(options) != "none"
        capacity = min(options["n_ctx"], pool or options["n_ctx"], model.memory_spec.n_positions)
        can_fork = not drafts and (not pool or pool >= _MOST_COMPLETIONS * (capacity + _BLOCK))
        fields = ["seed", "n"] if can_fork else ["seed"]
        if options["vision"]:  # an image is judged by the highest logprob, which it gives only for a greedy choice
            fields = ["images", "cache"]
        return Features(
            capacity=capacity,
            fields=[*fields, "adapter"] if options["lora"] else fields,
            n_slots=_MOST_COMPLETIONS,
            edges=(_BLOCK, options["n_batch"]),
            events=("hits",) if options["enable_prefix_caching"] else (),
            cache_type=options["cache_type"],
            arithmetic=Arithmetic(f32_angles=True),
            hparams=_NO_CAP if any(layer.softcap for layer in model.memory_spec.attention) else {},
            switches={field: name for field, name in _SWITCHES.items() if True in self.options(model)[name]},
            applies_adapters=True,
            least_image_size=_IMAGE_SIZE,
            image_size=_IMAGE_SIZE,
            untried=(
                "a count of reused tokens (it gives none)",
                "cache eviction",
                "sparse attention",
                "beam search",
                "requests with different adapters at once (it takes one at a time)",
                "drafts and sampling with images" if model.arch == "gemma3" else "images (only gemma3 has an encoder)",
            ),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        from kvcheck.targets.openvino.server import OpenVinoServer

        given: dict[str, Any] = {
            name: str(self.exporter.folder(each)) for name, each in _models(model, options).items()
        }
        if options["lora"]:
            given["adapters"] = _saved_adapters(model, place_for(model, "openvino"))
        try:
            server = OpenVinoServer(**given, **_arguments(options))
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]  # after the places in its source
            raise Unsupported(f"OpenVINO does not load this {model.arch}: {reason}") from None
        if options["vision"]:
            return WithTwin(server, lambda: OpenVinoServer(**given, **_twins_arguments(options)))
        return server

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.openvino import server

        model, options = case.build_model(), options_of(self, case)
        models = _models(model, options)
        given: dict[str, Any] = {name: name for name in models}
        if options["lora"]:
            given["adapters"] = _saved_adapters(model, folder, relative=True)
        start, all_logprobs = f"OpenVinoServer(**{given | _arguments(options)})", "cacheless('model', text)"
        if options["vision"]:
            start, all_logprobs = (
                f"WithTwin({start}, lambda: OpenVinoServer(**{given | _twins_arguments(options)}))",
                "",
            )
        elif (adapter := _failing_adapter(outcome)) and isinstance(model, Model):
            models["merged"], all_logprobs = adapted(model, adapter), "cacheless('merged', text)"
        for name, each in models.items():
            self.exporter.save(each, folder / name)
        return Reproducer(
            title="Written for OpenVINO GenAI.",
            environment=_NO_TELEMETRY,
            modules=(server,),
            start=start,
            all_logprobs=all_logprobs,
        ).write(outcome, folder)


def _failing_adapter(outcome: Outcome) -> str | None:
    id = outcome.failure.request if outcome.failure else None
    return next((step.op.adapter for step in outcome.sent if isinstance(step.op, Request) and step.op.id == id), None)


def _draft(options: Options) -> str:
    return "none" if options["vision"] else str(options["draft"])


def _models(model: AnyModel, options: Options) -> dict[str, AnyModel]:
    if options["vision"]:
        return {"model": _seeing(model)}
    if options["draft"] == "model" and isinstance(model, Model):
        return {"model": model, "draft": draft_model(model)}
    return {"model": model}


def _seeing(model: AnyModel) -> Seeing:
    if not isinstance(model, Model) or model.arch != "gemma3":
        raise Unsupported("only gemma3 has an image encoder that can be exported")
    try:
        return Seeing.of(model)
    except ModelError as error:
        raise Unsupported(str(error)) from None


def _saved_adapters(model: AnyModel, folder: Path, *, relative: bool = False) -> dict[str, tuple[str, float]]:
    """The file and the scale of each."""
    if not isinstance(model, Model):
        raise Unsupported("only an exact architecture has adapters")
    adapters = {}
    for name, (seed, scale) in ADAPTERS.items():
        file = Path(f"adapter-{seed}", "adapter_model.safetensors")
        if not (folder / file).exists():
            tiny_adapter(model, seed).save(folder / file.parent)
        adapters[name] = str(file if relative else folder / file), scale
    return adapters


def _twins_arguments(options: Options) -> dict[str, Any]:
    """It reads each prompt in one step."""
    plain = {"enable_prefix_caching": False, "dynamic_split_fuse": False, "num_kv_blocks": 0}
    return _arguments({**options, **plain})


def _arguments(options: Options) -> dict[str, Any]:
    names = ("num_kv_blocks", "enable_prefix_caching", "dynamic_split_fuse", "cache_interval_multiplier")
    scheduling = {name: options[name] for name in names if name in options}
    n_batch = options["n_batch"]
    if not options["dynamic_split_fuse"]:  # then a step must have room for a whole prompt, and for each sequence
        n_batch = max(n_batch, 2 * options["n_ctx"], options["n_seq_max"])
    return {
        "scheduling": scheduling | {"max_num_batched_tokens": n_batch, "max_num_seqs": options["n_seq_max"]},
        "precision": _PRECISIONS[options["cache_type"]],
        "n_draft": 0 if _draft(options) == "none" else options["n_draft"],
        "sees": options["vision"],
    }
