"""`kvcheck replay`."""

from dataclasses import replace
from pathlib import Path

from kvcheck.cases.files import load_case
from kvcheck.commands import FINDINGS, PASSED
from kvcheck.commands.outputs import ReportFiles, require_writable
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.errors import UsageError
from kvcheck.findings.known import load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.report.contents import compile_report
from kvcheck.report.text import describe_entry, describe_known, describe_setup, describe_steps, worst_error
from kvcheck.search.loop import Search
from kvcheck.search.options import SearchOptions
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
    strict: bool,
    self_replay: bool,
    known: Path | None,
    out: Path,
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
) -> int:
    files = ReportFiles(json_file, junit, html)
    require_writable(out, "--out", folder=True)
    case = load_case(file, lib=lib)
    case = replace(
        case,
        model=model_source(model, url) or case.model,
        strict=case.strict or strict,
        self_replay=case.self_replay or self_replay,
    )
    choice, entries = TargetChoice(target, backend.lower(), lib, url), load_known(known) if known else []
    with Pool(choice, timeout=timeout) as pool:
        case = level_of(pool.target).with_settings(pool.target, case, parse_settings(settings))
        search = Search(pool, Recipe(case.arch, case.model, self_replay=case.self_replay), SearchOptions(), entries)
        outcome = search.replay(case)
    result = search.result
    report = compile_report([result], pool.target, choice, out, seed=None, strict=case.strict, interrupted=False)
    files.write(report)
    for entry in report.entries:
        print("\n".join(filter(None, (describe_entry(entry), entry.finding.failure.details))))
    if report.entries:
        return FINDINGS
    print("\n".join((describe_setup(case), *describe_steps(outcome), *describe_known(report))))
    if not outcome.tally.n_decodes and not any(result.known.values()):
        raise UsageError(f"nothing was checked: {outcome.unsupported or 'no decode returned logits'}")
    print(f"passed: {outcome.tally.n_ops} operations with the probes; error / tolerance {worst_error(result.tally)}")
    return PASSED
