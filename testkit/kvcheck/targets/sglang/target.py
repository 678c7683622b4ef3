"""SGLang as a target. The library is imported when the first case runs."""

import contextlib
import functools
import importlib
import pprint
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, Unsupported, Update
from kvcheck.ext import Options, Promise, Reproducer, options_of, place_for, version_of
from kvcheck.targets.sglang import host, mending, server, sessions, stepping
from kvcheck.targets.sglang.files import save
from kvcheck.targets.sglang.options import Menu, menu_for, server_arguments, settled
from kvcheck.targets.sglang.promises import promised
from kvcheck.targets.vllm_engine import interpreter
from kvengine import ModelError

_FEW_HEADS = {"n_ssm_head": 2}
"""Triton's interpreter takes heads and layers in turn."""
_PINS: dict[str, dict[str, Any]] = {
    "gemma2": {"score_cap": 1e6},
    "gemma3": {"tied": True, "n_layer": 2, "window_period": 2},
    "nemotron_h": {"n_group": 8},
    "falcon-h1": _FEW_HEADS,
    "granitehybrid": {"head_dim": 16, "n_layer": 2, **_FEW_HEADS},
}
"""SGLang ignores a config's `tied`, `n_group` and `head_dim` in these, and its plain backend has no cap on scores."""
_LEVERS = {"n_spare_tokens": (4096,), "page_size": (1,), "disable_hybrid_swa_memory": (True,), "n_states": (256,)}
_MENDED = "two faulty reads of a window"
_UNTRIED = ("streams and CUDA graphs", "attention kernels other than Triton's and torch's", "parallelism", "images")


class SglangTarget:
    name = "sglang"
    distribution = "sglang"
    releases = ("0.5.23", "1.0.1")
    install = "use the python that ci/install-sglang prints"
    catalogue = Path(__file__).with_name("faults")
    replaces = host.REPLACED
    model_format = "hf"
    devices = ("cpu",)
    isolated = True
    examples = 6
    slow_options = ("attention_backend", "lora_backend", "draft")

    def before_fork(self) -> None:
        host.load()
        with contextlib.suppress(RuntimeError):  # only the file tier needs it
            # SGLang compiles this once. In a case, that could count as a step that hangs.
            importlib.import_module("sglang.srt.mem_cache.cpp_utils.native_hash")._load_native_hash_module()

    def options(self, model: AnyModel) -> Menu:
        return menu_for(model)

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Menu:
        """Without Triton's attention, which would take minutes."""
        sizes = {"n_ctx": (n_tokens,), "n_seq_max": (n_requests,), "n_batch": (None, 128, 256), "page_size": (1, 16)}
        plain = dict.fromkeys(("attention_backend", "lora_backend"), ("torch_native",))
        return {**sizes, **plain, "draft": ("none",), "mamba_chunk_size": (128,)}

    def features(self, model: AnyModel, options: Options) -> Features:
        options, menu = settled(options), menu_for(model)
        fields = ["seed", "salt", "cache"]
        if options["lora"]:
            fields.append("adapter")
        if options["schedule_policy"] == "priority":
            fields.append("priority")
        replaced = [*host.REPLACED, *([_MENDED] if "unmended" in options else [])]
        edges = (options["page_size"], options["n_batch"], options.get("mamba_chunk_size"))
        return Features(
            capacity=options["n_ctx"],
            fields=fields,
            actions=("reset",),
            edges=[edge for edge in edges if edge and edge > 1],
            events=("hits", "preemptions", "restores", "restores from files", "continued sessions", "rejected drafts"),
            promises=[Promise("its radix tree keeps whole pages", functools.partial(promised, model, options))],
            levers={name: values for name, values in _LEVERS.items() if name in menu},
            tiers=[{"hicache": "host", "n_spare_tokens": 0, "page_size": 4}],
            applies_adapters=True,
            is_slow="mamba_chunk_size" in options or menu["attention_backend"][0] == "triton",
            switches={"adapter": "lora"} if "lora" in menu else {},
            arithmetic=Arithmetic(f32_angles=True),
            hparams=_PINS.get(model.arch, {}),
            untried=[*_UNTRIED, *(f"{part} (replaced)" for part in replaced)],
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        options, folder = settled(options), str(place_for(model, "sglang"))
        with _skipping():
            save(model, options, Path(folder))
            return _Skipping(folder, **server_arguments(options))

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model, options = case.build_model(), settled(options_of(self, case))
        save(model, options, folder)
        plain = {name: values[0] for name, values in menu_for(model).items()}
        plain |= {name: options[name] for name in ("n_ctx", "lora")}
        both = {"OPTIONS": server_arguments(options), "PLAIN": server_arguments(settled(plain))}
        return Reproducer(
            title=f"Written for SGLang {version_of(self)}. It needs no GPU.",
            modules=(interpreter, host, mending, sessions, stepping, server),
            setup="\n".join(f"{name} = {pprint.pformat(each, sort_dicts=False)}" for name, each in both.items()),
            start="SglangServer('.', **OPTIONS)",
            uncached="first_logprobs(SglangServer('.', **PLAIN), text, like)",
        ).write(outcome, folder)


class _Skipping(server.SglangServer):
    def step(self) -> Sequence[Update]:
        with _skipping():
            return super().step()


@contextlib.contextmanager
def _skipping() -> Iterator[None]:
    try:
        yield
    except (ModelError, server.NotStarted) as refusal:
        raise Unsupported(f"SGLang does not take this model or these options: {refusal.args[0]}") from None
    except server.CannotRun as reason:
        raise Unsupported(f"this needs more of a card than kvcheck replaces: {reason.args[0]}") from None
