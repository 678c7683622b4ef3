"""mlx-lm's generation loops as a target. The library is imported when the first case runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome
from kvcheck.ext import Options, draft_model, options_of
from kvcheck.targets.mlx_lm.generating import MlxCaller
from kvcheck.targets.mlx_lm.session import dialect_for
from kvcheck.targets.mlx_lm.target import REQUIRED, MlxLm, loaded
from kvengine import Model


class MlxGenerateTarget(MlxLm):
    name = "mlx-lm-generate"
    catalogue = Path(__file__).with_name("generate_faults")
    examples = 9

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        return {
            "n_ctx": (32,),  # it has no limit of its own: this only bounds the requests that are drawn
            "n_seq_max": (4, 4, 1, 2),
            "n_ubatch": (2048, 2048, 1, 3, 8),
            "prefill_batch_size": (8, 8, 1, 2),
            "completion_batch_size": (32, 32, 2),
            "n_draft": (0, 0, 0, 1, 3) if isinstance(model, Model) else (0,),
        }

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=options["n_ctx"],
            fields=("seed", "cache"),
            edges=(min(options["n_ubatch"], 8),),
            arithmetic=Arithmetic(f32_angles=True),
            hparams=REQUIRED.get(model.arch, {}),
            untried=("max_kv_size", "kv_bits"),
        )

    def start(self, model: AnyModel, options: Options) -> MlxCaller:
        self._import()
        drafter = _drafter(model, options)
        draft = drafter and loaded(drafter, self.backend)
        return MlxCaller(dialect_for(model, self.backend), loaded(model, self.backend), draft, options)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model, options = case.build_model(), options_of(self, case)
        return self.start(model, options).reproducer(outcome, self._title(), folder, model, _drafter(model, options))


def _drafter(model: AnyModel, options: Options) -> Model | None:
    return draft_model(model) if options["n_draft"] and isinstance(model, Model) else None
