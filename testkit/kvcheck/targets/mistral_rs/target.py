"""mistral.rs as a target. The library is imported when the first case runs."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, Unsupported
from kvcheck.ext import Client, Options, Promise, Reproducer, Source, most_left_by, options_of
from kvengine import ModelError

_ENVIRONMENT = {"MISTRALRS_CPU_KV_F32": "1", "RAYON_NUM_THREADS": "1", "RUST_LOG": "off", "HF_HUB_OFFLINE": "1"}
"""By default its cache is f16, whose rounding would hide small faults."""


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
        return {
            "n_ctx": (64, 32, 128),  # it has no limit of its own: this only bounds the requests that are drawn
            "n_seq_max": (32, 32, 1, 2, 3),
            "prefix_cache_n": (16, 16, 16, 1, 0),
        }

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,)}

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=options["n_ctx"],
            fields=("seed", "n"),
            n_slots=min(options["n_seq_max"], 3),
            events=("hits",) if options["prefix_cache_n"] else (),
            promises=[Promise("it keeps its latest answers", functools.partial(_promised, model, options))],
            levers={"prefix_cache_n": (64,)},
            arithmetic=Arithmetic(f32_angles=True),
            untried=("paged attention (it needs a GPU)", "an f16 cache", "drafts"),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        if refusal := _first_refusal(model):
            raise Unsupported(f"mistral.rs fails on this {model.arch} with nothing in its cache: {refusal}")
        return _started(model, _arguments(options))

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.mistral_rs import server

        _save(case.build_model(), folder / "model")
        return Reproducer(
            title="Written for mistral.rs.",
            environment=_ENVIRONMENT,
            modules=(server,),
            start=f"MistralRsServer('model', **{_arguments(options_of(self, case))})",
            has_threads=True,
        ).write(outcome, folder)


def _started(model: AnyModel, arguments: Mapping[str, int]) -> Server:
    from kvcheck.targets.mistral_rs.server import MistralRsServer

    with tempfile.TemporaryDirectory() as temporary:
        try:
            _save(model, folder := Path(temporary, "model"))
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


def _save(model: AnyModel, folder: Path) -> None:
    from kvcheck.targets.mistral_rs.server import write_tokenizer

    model.save(folder)
    write_tokenizer(folder, model.n_vocab)


def _arguments(options: Options) -> dict[str, int]:
    return {"max_seqs": options["n_seq_max"], "prefix_cache_n": options["prefix_cache_n"]}


def _promised(model: AnyModel, options: Options, source: Source) -> int:
    """It has an entry for each request's whole text. A state or a window cannot be rewound.

    It takes nothing if some entry covers the whole prompt, as it would then have no token to compute.
    """
    prompt = source.query.prompt
    is_covered = any(most_left_by(each, source.query) >= len(prompt) for each in source.all_requests)
    if is_covered or sum(each.query.n for each in source.requests_since) >= options["prefix_cache_n"]:
        return 0
    return source.n_shared if source.goes_on or model.memory_spec.kind == "kv" else 0
