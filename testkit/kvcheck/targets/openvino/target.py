"""OpenVINO GenAI as a target. The library is imported when the first case runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, Unsupported
from kvcheck.ext import Exporter, Options, Reproducer, draft_model, options_of
from kvengine import Model

_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_BLOCK = 32
"""Tokens, on the CPU."""
_PRECISIONS = {"f32": "f32", "f16": "f16", "q8_0": "u8"}
_MOST_COMPLETIONS = 3
_NO_CAP = {"score_cap": 1e6}
"""An export leaves the scores uncapped."""


def _export(source: Path, folder: Path) -> None:
    from optimum.exporters.openvino import main_export

    main_export(str(source), folder, task="text-generation-with-past", convert_tokenizer=True)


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
        }
        if model.memory_spec.states:
            menu["cache_interval_multiplier"] = (1, 1, 2)
        return menu

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,), "num_kv_blocks": (0, n_tokens // _BLOCK + 1), "n_batch": (256, 100)}

    def features(self, model: AnyModel, options: Options) -> Features:
        pool, drafts = options["num_kv_blocks"] * _BLOCK, options["draft"] != "none"
        capacity = min(options["n_ctx"], pool or options["n_ctx"], model.memory_spec.n_positions)
        can_fork = not drafts and (not pool or pool >= _MOST_COMPLETIONS * (capacity + _BLOCK))
        return Features(
            capacity=capacity,
            fields=("seed", "n") if can_fork else ("seed",),
            n_slots=_MOST_COMPLETIONS,
            edges=(_BLOCK, options["n_batch"]),
            events=("hits",) if options["enable_prefix_caching"] else (),
            cache_type=options["cache_type"],
            arithmetic=Arithmetic(f32_angles=True),
            hparams=_NO_CAP if any(layer.softcap for layer in model.memory_spec.attention) else {},
            untried=("a count of reused tokens (it gives none)", "cache eviction", "sparse attention", "beam search"),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        from kvcheck.targets.openvino.server import OpenVinoServer

        folders = {name: str(self.exporter.folder(each)) for name, each in _models(model, options).items()}
        try:
            return OpenVinoServer(folders["model"], draft=folders.get("draft", ""), **_arguments(options))
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]  # after the places in its source
            raise Unsupported(f"OpenVINO does not load this {model.arch}: {reason}") from None

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.openvino import server

        options = options_of(self, case)
        models = _models(case.build_model(), options)
        for name, model in models.items():
            self.exporter.save(model, folder / name)
        arguments = {name: name for name in models} | _arguments(options)
        return Reproducer(
            title="Written for OpenVINO GenAI.",
            environment=_NO_TELEMETRY,
            modules=(server,),
            start=f"OpenVinoServer(**{arguments})",
            all_logprobs="cacheless('model', text)",
        ).write(outcome, folder)


def _models(model: AnyModel, options: Options) -> dict[str, AnyModel]:
    if options["draft"] == "model" and isinstance(model, Model):
        return {"model": model, "draft": draft_model(model)}
    return {"model": model}


def _arguments(options: Options) -> dict[str, Any]:
    names = ("num_kv_blocks", "enable_prefix_caching", "dynamic_split_fuse", "cache_interval_multiplier")
    scheduling = {name: options[name] for name in names if name in options}
    n_batch = options["n_batch"]
    if not options["dynamic_split_fuse"]:  # then a step must have room for a whole prompt, and for each sequence
        n_batch = max(n_batch, 2 * options["n_ctx"], options["n_seq_max"])
    return {
        "scheduling": scheduling | {"max_num_batched_tokens": n_batch, "max_num_seqs": options["n_seq_max"]},
        "precision": _PRECISIONS[options["cache_type"]],
        "n_draft": 0 if options["draft"] == "none" else options["n_draft"],
    }
