"""`kvcheck replay`."""

from dataclasses import replace
from pathlib import Path

from kvcheck.cases.files import load_case
from kvcheck.cases.outcome import Outcome
from kvcheck.commands.outputs import Outputs, exit_status
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.errors import printable
from kvcheck.findings.known import load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.report.contents import Report
from kvcheck.report.filing import Filer
from kvcheck.report.text import (
    describe_entry,
    describe_known,
    describe_scope,
    describe_setup,
    describe_steps,
    worst_error,
)
from kvcheck.search.loop import Search
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Conclusion
from kvcheck.targets.choice import TargetChoice
from kvcheck.workers.pool import Pool


def main(
    *,
    file: Path,
    target: str,
    backend: str,
    lib: str | None,
    url: str | None,
    model: Path | None,
    settings: list[str] | None,
    timeout: float,
    in_process: bool,
    strict: bool,
    self_replay: bool,
    known: Path | None,
    out: Path,
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
) -> int:
    outputs = Outputs(out, json_file, junit, html)
    outputs.require_apart_from(file, known, model)
    case = load_case(file, lib=lib)
    case = replace(
        case,
        model=model_source(model, url) or case.model,
        strict=case.strict or strict,
        self_replay=case.self_replay or self_replay,
    )
    choice, interrupted = TargetChoice(target, backend.lower(), lib, url), False
    with Pool(choice, timeout=timeout, isolate=not in_process) as pool:
        case = level_of(pool.target).with_settings(pool.target, case, parse_settings(settings))
        entries, filer = load_known(known, pool.target) if known else [], Filer(pool, choice, out)
        search = Search(pool, Recipe(case.arch, case.model, self_replay=case.self_replay), SearchOptions(), entries)
        result, outcome = search.result, Outcome()
        try:
            outcome = search.replay(case)
            filer.file(result)
        except KeyboardInterrupt:
            interrupted = True
    report = Report(*result.target, None, [result], filer.entries([result]), case.strict, interrupted)
    troubles = filer.errors + outputs.write(report)
    lines = [describe_entry(entry) for entry in report.entries]
    if not lines:
        lines = [
            describe_setup(case),
            *describe_steps(outcome),
            *([outcome.failure.message] if outcome.failure else []),
        ]
    lines += [*describe_known(report), *describe_scope(report)]
    if result.verdict is Conclusion.PASSED:
        lines.append(
            f"passed: {result.tally.n_ops} operations with the probes; error / tolerance {worst_error(result)}"
        )
    outputs.console().out(printable("\n".join(lines)))
    return exit_status(report, troubles)
