"""`kvcheck reuse`."""

from pathlib import Path
from time import monotonic
from typing import Any

from kvcheck.cases.text_files import write_text
from kvcheck.commands import PASSED, taken_from
from kvcheck.commands.engines import Engines
from kvcheck.commands.outputs import Outputs
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.commands.subjects import subjects
from kvcheck.errors import UsageError
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import SERVING, level_of
from kvcheck.models.real_sizes import real_window
from kvcheck.report.reuse import as_html, as_text
from kvcheck.search.reuse import measure, planned
from kvcheck.search.timing import time_limit

_WITHOUT_A_BASELINE = {"baseline_with": None, "baseline_lib": None, "baseline_python": None, "in_process": False}
_USUAL_ARCH = "gemma3"
"""A window makes reuse hard."""


def main(
    *,
    arch: str | None,
    model: Path | None,
    like: Path | None,
    settings: list[str] | None,
    time: float,
    html: Path | None,
    **shared: Any,
) -> int:
    start, engines = monotonic(), taken_from(shared | _WITHOUT_A_BASELINE, Engines)
    outputs = Outputs(json=None, junit=None, html=html, summary=None)
    outputs.require_apart_from(model, like)
    if model and like:
        raise UsageError("--model and --like each name the model, so give only one of them")
    source = (
        {"like": str(like.resolve()), **real_window(like)} if like else model_source(model, engines.given.get("url"))
    )
    fixed, choice = source | parse_settings(settings), engines.choice(serving=True)
    with engines.pools(choice, engines.n_jobs("auto", real_model=model is not None)) as (pool, _):
        if level_of(pool.target) is not SERVING:
            raise UsageError(f"{pool.target.name} has no prompt cache; choose a server from `kvcheck targets`")
        words = [arch] if arch else [] if source else [_USUAL_ARCH]
        subject, *others = subjects(words, Recipe("", fixed), pool.target).values()
        if others:
            raise UsageError("kvcheck reuse measures one model at a time")
        measurement = planned(pool, SERVING.survey(pool.target, subject.recipe).blank, fixed)
        with time_limit(time, start, pool):
            measure(pool, measurement)
    if not any(played.turns for played in measurement.played.values()):
        troubles = (played.trouble for played in measurement.played.values())
        raise UsageError(f"nothing was measured: {next(troubles, 'the time ran out. Raise --time')}")
    outputs.console().out(as_text(measurement))
    if html:
        write_text(html, as_html(measurement))
    return PASSED
