"""vLLM's whole engine as a target. The library is imported when the first case runs."""

import contextlib
import importlib.util
import json
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Unsupported, UsageError, tiny_model
from kvcheck.ext import Client, Options, described, draft_model, options_of, version_of
from kvcheck.targets.vllm import release
from kvcheck.targets.vllm.models import sizes_for_the_real_runner
from kvcheck.targets.vllm.options import Menu, has_draft_layer
from kvcheck.targets.vllm.promises import LEVERS, Promises
from kvcheck.targets.vllm.target import VllmTarget
from kvcheck.targets.vllm_engine import host
from kvcheck.targets.vllm_engine.options import engine_arguments, in_effect, menu_for
from kvengine import Model

if TYPE_CHECKING:
    from kvcheck.targets.vllm_engine.server import EngineServer

_WITHOUT_A_CARD = (
    "the device, by Triton's interpreter",
    "streams and events, by ones that end at once",
    "the driver's copies to and from the host, by memmove",
)


class VllmEngineTarget:
    name = "vllm-engine"
    distribution = "vllm"
    releases = ("0.35.0", "0.36.0")
    catalogue = VllmTarget.catalogue
    install = "pip install vllm; or, without a GPU, use the python that ci/install-vllm-engine prints"
    model_format = "hf"
    isolated = True
    examples = 4

    def __init__(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise UsageError(f"triton is not installed. To get it: {self.install}")
        self.replaces = () if host.has_a_card() else _WITHOUT_A_CARD
        self._first_errors: dict[tuple[str, bool], str] = {}

    def before_fork(self) -> None:
        host.load()

    def options(self, model: AnyModel) -> Menu:
        return menu_for(model.memory_spec)

    def features(self, model: AnyModel, options: Options) -> Features:
        block_size = options["block_size"]
        return Features(
            capacity=options["n_ctx"],
            fields=("n", "seed", "salt", "cache", "priority", *(["images"] if options["takes_images"] else [])),
            actions=("reset",),
            n_slots=3,
            edges=(block_size, block_size, 2 * block_size, min(options["n_batch"], options["n_ctx"])),
            events=("hits",) if options["enable_prefix_caching"] else (),
            promises=[*Promises(model.memory_spec, in_effect(options))],
            levers={**{name: values for name, values in LEVERS.items() if name in options}, "block_size": (16,)},
            tiers=[{"offload": "native", "n_spare_blocks": 0}],
            hparams={**sizes_for_the_real_runner(model), **(_cheap_sizes(model) if self.replaces else {})},
            arithmetic=Arithmetic(f32_angles=True),
            is_slow=bool(self.replaces),
            image_size=options["image_size"],
            switches={"images": "takes_images"},
            untried=(
                "adapters",
                "a real image encoder",
                "CUDA graphs",
                "parallelism",
                *(["a card and its streams"] if self.replaces else []),
            ),
        )

    def start(self, model: AnyModel, options: Options) -> "EngineServer":
        if self.replaces and (error := self._first_error(model)):
            raise Unsupported(f"without a card, vLLM cannot run this {model.arch}: {error}")
        with tempfile.TemporaryDirectory() as folder:
            return _started(model, options, Path(folder))

    def _first_error(self, model: AnyModel) -> str:
        """Experts, among other layers, need compiled kernels. That shows only at the first request."""
        kind = model.arch, bool(getattr(getattr(model, "hparams", None), "n_expert", 0))
        if kind not in self._first_errors and model.arch != "llama":
            options = {name: values[0] for name, values in self.options(model).items()}
            with tempfile.TemporaryDirectory() as folder:
                server = _started(model, options | {"enable_prefix_caching": False}, Path(folder))
            with contextlib.closing(server):
                try:
                    (client := Client(server)).request("a", (1, 2))
                    client.wait()
                    self._first_errors[kind] = ""
                except Exception as error:
                    self._first_errors[kind] = described(error)[0]
        return self._first_errors.get(kind, "")

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        server = _started(case.build_model(), options := options_of(self, case), folder)
        from kvcheck.targets.vllm_engine.reproducer import write_program

        return write_program(server, _sight(options, folder), version_of(self), outcome, folder)


def _cheap_sizes(model: AnyModel) -> dict[str, int]:
    """The interpreter's time goes by the number of layers and of heads."""
    hparams = vars(model.hparams) if isinstance(model, Model) else {}
    sizes = {"n_ssm_head": 2} if "n_ssm_head" in hparams else {}
    return sizes | {"n_layer": 2, "window_period": 2} if "window_period" in hparams else sizes


def _started(model: AnyModel, options: Options, folder: Path) -> "EngineServer":
    host.load()
    from kvcheck.targets.vllm_engine.seeing import let_see
    from kvcheck.targets.vllm_engine.server import EngineServer

    if options["block_size"] % 16 and model.memory_spec.attention:
        raise Unsupported("vLLM's attention backends take only blocks that are multiples of 16")
    if options["n_ctx"] > (n_positions := _n_positions(model)):
        raise Unsupported(f"vLLM's table for this YaRN ends at {n_positions:g} positions, which no real model passes")
    sizes, habits = (
        (options["n_spare_blocks"], options["n_offloaded"]),
        (options["idles"], options["reset_running_requests"]),
    )
    try:
        arguments = engine_arguments(options, model.memory_spec, _saved(model, options, folder))
        let_see(*_sight(options, folder))
        server = EngineServer(arguments, *sizes, *habits)
    except Exception as error:
        words = release.words_of_refusal(error) or described(error)[0]
        raise Unsupported(f"vLLM does not start: {words.replace(str(folder), '')}") from None
    block_size = server.engine.vllm_config.cache_config.block_size
    if model.memory_spec.attention and block_size > options["block_size"]:
        server.close()
        raise Unsupported(f"vLLM raises block_size to {block_size}, so that a block of keys is as large as a state")
    return server


def _n_positions(model: AnyModel) -> float:
    """A real config's length is within its YaRN's. A tiny one's is not, so that short texts show the scaling."""
    hparams = vars(model.hparams) if isinstance(model, Model) else {}
    return hparams["n_ctx_unscaled"] * hparams["rope_factor"] if hparams.get("rope_scaling") == "yarn" else math.inf


def _sight(options: Options, folder: Path) -> tuple[str, int]:
    """The arguments of `let_see`."""
    config = json.loads((folder / "model" / "config.json").read_bytes())
    return config["architectures"][0], options["image_size"] if options["takes_images"] else 0


def _saved(model: AnyModel, options: Options, folder: Path) -> dict[str, str]:
    models = {"model": model}
    if has_draft_layer(options):
        models["draft"] = _drafter(model, options["draft"])
    for name, each in models.items():
        each.save(folder / name)
    return {name: str(folder / name) for name in models}


def _drafter(model: AnyModel, method: str) -> Model:
    """Its keys are as wide as the model's, or vLLM would give the two blocks of different sizes."""
    if method == "draft_model" and isinstance(model, Model) and model.memory_spec.kind == "kv":
        return draft_model(model)
    hparams = vars(model.hparams) if isinstance(model, Model) else {}
    heads = {name: hparams[name] for name in ("n_head", "n_head_kv", "head_dim") if name in hparams}
    return tiny_model("llama", n_layer=1, n_vocab=model.n_vocab, **heads)
