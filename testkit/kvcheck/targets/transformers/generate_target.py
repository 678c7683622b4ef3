"""transformers' `generate` as a target. The library is imported when the first case runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome
from kvcheck.ext import Options, draft_model, options_of
from kvcheck.targets.transformers.generating import GenerateCaller
from kvcheck.targets.transformers.loading import loaded
from kvcheck.targets.transformers.target import Transformers
from kvengine import Model


class GenerateTarget(Transformers):
    name = "transformers-generate"
    catalogue = Path(__file__).with_name("generate_faults")
    examples = 12

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        return {
            "n_ctx": (32,),  # it has no limit of its own: this only bounds the requests that are drawn
            "n_seq_max": (4, 1, 2),
            "cache_implementation": (None, None, "dynamic", "static"),
            "keep_cache": (True, True, True, False),
            "num_beams": (1, 1, 1, 1, 1, 2, 3),
            "n_ubatch": (None, None, None, 1, 3, 8),
            "draft": (None, None, "ngram", "model") if isinstance(model, Model) else (None, None, "ngram"),
            "n_draft": (3, 1, 6),
            "flash_attn": (False, True),
        }

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=options["n_ctx"],
            fields=("n", "seed", "cache"),
            n_slots=3,
            edges=(options["n_ubatch"] or 8,),
            arithmetic=Arithmetic(f32_angles=True, exact_halves=True),
            untried=("offloaded caches", "quantized caches"),
        )

    def start(self, model: AnyModel, options: Options) -> GenerateCaller:
        self._import()
        drafter = _drafter(model, options)
        draft = drafter and loaded(drafter, options["flash_attn"], self.backend).model
        return GenerateCaller(loaded(model, options["flash_attn"], self.backend), draft, options)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model, options = case.build_model(), options_of(self, case)
        return self.start(model, options).reproducer(outcome, self._title(), folder, model, _drafter(model, options))


def _drafter(model: AnyModel, options: Options) -> Model | None:
    return draft_model(model) if options["draft"] == "model" and isinstance(model, Model) else None
