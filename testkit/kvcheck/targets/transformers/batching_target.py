"""transformers' continuous batching as a target. The library is imported when the first case runs."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Query, Server, Unsupported, UsageError, tiny_model
from kvcheck.ext import Options, Promise, Reproducer, Source, options_of, summary
from kvcheck.targets.transformers.loading import loaded
from kvcheck.targets.transformers.target import Transformers

_MENU: Mapping[str, Sequence[Any]] = {
    "block_size": (4, 4, 8, 16, 256),
    "num_blocks": (16, 4, 6, 8),  # by default the library would size its cache to the machine's memory
    "n_batch": (64, 4, 8, 16),
    "n_seq_max": (None, None, 1, 2),
    "scheduler_type": ("fifo", "fifo", "prefill_first"),
    "safety_margin": (None, None, 0.0, 0.5),
    "allow_block_sharing": (True, True, True, False),
}
_NAMES = {"block_size": "page_size", "n_batch": "max_batch_tokens", "n_seq_max": "max_requests_per_batch"}
_NO_CAP = {"score_cap": 1e6}
"""Its paged attention leaves the scores uncapped."""
_USUAL_MARGIN = 0.2
_SETUP = """\
from transformers import AutoModelForCausalLM

folder = "model"
{load}
"""


class BatchingTarget(Transformers):
    name = "transformers-batching"
    catalogue = Path(__file__).with_name("batching_faults")
    examples = 15
    replaces = ("the generation thread",)

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        self._import()
        return {name: values for name, values in _MENU.items() if name in _fields()} | {"flash_attn": (False, True)}

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        block_size = 16 if n_requests > 2 else 256
        n_blocks = n_tokens // block_size + 1
        menu = {"block_size": (block_size,), "num_blocks": (n_blocks,), "n_batch": (256, 1024), "n_seq_max": (None,)}
        return {name: values for name, values in menu.items() if name in _fields()}

    def features(self, model: AnyModel, options: Options) -> Features:
        sharing = [
            Promise("it shares the whole blocks of a prompt", functools.partial(_promised, options, least=2)),
            Promise("it shares them also if the answer was one token", functools.partial(_promised, options, least=1)),
        ]
        return Features(
            capacity=min(options["block_size"] * options["num_blocks"], 272 if options["n_batch"] <= 64 else 8192),
            fields=("n",),
            edges=(options["block_size"], options["n_batch"]),
            # No blocks are shared in a model with windows.
            events=("preemptions",) if model.memory_spec.windows else ("hits", "evictions", "preemptions"),
            promises=[] if model.memory_spec.windows or not options["allow_block_sharing"] else sharing,
            levers={"allow_block_sharing": (True,), "num_blocks": (1024,), "block_size": (4,)},
            untried=[f"{name} (not in this release)" for name in _MENU if name not in _fields()],
            arithmetic=Arithmetic(f32_angles=True, exact_halves=True),
            hparams=_NO_CAP if any(layer.softcap for layer in model.memory_spec.attention) else {},
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        from kvcheck.targets.transformers.batching import BatchingServer

        logging.getLogger("ContinuousBatchingLogger").disabled = True
        module = loaded(model, options["flash_attn"], self.backend).model
        try:
            return BatchingServer(module, _config(options, self.backend))
        except Exception as error:
            if isinstance(error, MemoryError) and importlib.util.find_spec("psutil") is None:
                raise UsageError("this transformers finds no memory for its cache until psutil is installed") from None
            raise Unsupported(f"continuous batching does not take this {model.arch}: {summary(error)}") from None

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.transformers import batching

        model, options = case.build_model(), options_of(self, case)
        dialect = loaded(model, options["flash_attn"], self.backend).dialect
        if not (folder / "model").exists():
            dialect.save(model, folder / "model")
        setup, start = _SETUP.format(load=dialect.load), f"BatchingServer(model, {_config(options, self.backend)})"
        title, uncached = f"Written for transformers {self.version}.", "cacheless(model, text)"
        program = Reproducer(title=title, modules=(batching,), setup=setup, start=start, uncached=uncached)
        return program.write(outcome, folder)


def _promised(options: Options, source: Source, *, least: int) -> int:
    """For an answer of at `least` so many tokens. All cached blocks are evicted once the free ones reach the margin."""
    size: int = options["block_size"]
    n_blocks = sum(each.query.n * (each.query.length // size + 2) for each in source.all_requests)
    is_kept = n_blocks <= options["num_blocks"] * (1 - (options.get("safety_margin") or _USUAL_MARGIN))
    shared = min(source.n_shared, source.n_prompt)
    return shared - shared % size if is_kept and source.earlier.query.max_tokens >= least else 0


@functools.cache
def _fields() -> dict[str, str]:
    """For each option that this release has, its field in `ContinuousBatchingConfig`."""
    from transformers import ContinuousBatchingConfig

    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    return {name: field for name in _MENU for field in (name, _NAMES.get(name)) if field in fields}


def _config(options: Options, device: str) -> dict[str, Any]:
    config = {field: options[name] for name, field in _fields().items()}
    return config | {"num_blocks": options["num_blocks"] + _n_reserved_blocks(device)}


@functools.cache
def _n_reserved_blocks(device: str) -> int:
    """Some releases keep a block in hand, beyond those that a request's tokens take. None promises otherwise."""
    from kvcheck.targets.transformers.batching import BatchingServer

    config = {_fields()["block_size"]: 4, "num_blocks": 4, "max_batch_tokens": 16}
    with contextlib.closing(BatchingServer(loaded(tiny_model("llama"), False, device).model, config)) as server:
        server.send(Query("full", (1,) * 15))
        try:
            return 0 if any(update.tokens for update in server.step()) else 1
        except RuntimeError:
            return 1
