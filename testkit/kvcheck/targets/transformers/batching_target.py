"""transformers' continuous batching as a target. The library is imported when the first case runs."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.errors import Unsupported
from kvcheck.models.catalogue import AnyModel
from kvcheck.oracle.tolerance import Arithmetic
from kvcheck.targets.scripted.target import summary
from kvcheck.targets.serving.client import Server
from kvcheck.targets.serving.protocol import Features, Options
from kvcheck.targets.serving.reproducer import Script
from kvcheck.targets.serving.setup import options_of
from kvcheck.targets.transformers.loading import loaded
from kvcheck.targets.transformers.target import TransformersTarget

_NAMES = {"block_size": "page_size", "n_batch": "max_batch_tokens", "n_seq_max": "max_requests_per_batch"}
_SETUP = """\
from transformers import AutoModelForCausalLM

folder = "model"
{load}


def uncached(text):
    return cacheless(model, text)
"""


class BatchingTarget:
    name = "transformers-batching"
    model_format = "hf"
    examples = 15

    def __init__(self, backend: str = "cpu") -> None:
        self.version = TransformersTarget(backend).version

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """By default the library would size its cache to the machine's memory."""
        return {
            "block_size": (4, 4, 8, 16, 256),
            "num_blocks": (16, 4, 6, 8),
            "n_batch": (64, 4, 8, 16),
            "n_seq_max": (None, None, 1, 2),
            "scheduler_type": ("fifo", "fifo", "prefill_first"),
            "safety_margin": (None, None, 0.0, 0.5),
            "allow_block_sharing": (True, True, True, False),
            "flash_attn": (False, True),
        }

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        block_size = 16 if n_requests > 2 else 256
        n_blocks = n_tokens // block_size + 1
        return {"block_size": (block_size,), "num_blocks": (n_blocks,), "n_batch": (256, 1024), "n_seq_max": (None,)}

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=min(options["block_size"] * options["num_blocks"], 272 if options["n_batch"] <= 64 else 8192),
            fields=("n",),
            edges=(options["block_size"], options["n_batch"]),
            # No blocks are shared in a model with windows.
            events=("preemptions",) if model.memory_spec.windows else ("hits", "evictions", "preemptions"),
            arithmetic=Arithmetic(f32_angles=True, exact_halves=True),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        from kvcheck.targets.transformers.batching import BatchingServer

        logging.getLogger("ContinuousBatchingLogger").disabled = True
        module = loaded(model, options["flash_attn"]).model
        try:
            return BatchingServer(module, _config(options))
        except Exception as error:
            raise Unsupported(f"continuous batching does not take this {model.arch}: {summary(error)}") from None

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.transformers import batching

        model, options = case.build_model(), options_of(self, case)
        dialect = loaded(model, options["flash_attn"]).dialect
        if not (folder / "model").exists():
            dialect.save(model, folder / "model")
        setup, start = _SETUP.format(load=dialect.load), f"BatchingServer(model, {_config(options)})"
        return Script(f"Written for transformers {self.version}.", (batching,), setup, start).write(outcome, folder)


def _config(options: Options) -> dict[str, Any]:
    return {_NAMES.get(name, name): value for name, value in options.items() if name != "flash_attn"}
