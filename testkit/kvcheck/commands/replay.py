"""`kvcheck replay`."""

import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.cases.files import load_case, parse_unbuilt
from kvcheck.cases.folders import case_files
from kvcheck.cases.outcome import Outcome
from kvcheck.cases.text_files import read_text
from kvcheck.commands import taken_from
from kvcheck.commands.engines import Engines
from kvcheck.commands.outputs import Outputs, exit_status
from kvcheck.commands.releases import replay_on_each
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.errors import UsageError, as_usage_errors, printable
from kvcheck.findings.known import load_known
from kvcheck.levels import level_of
from kvcheck.report.contents import Report
from kvcheck.report.filing import Filer
from kvcheck.report.terminal import print_replays
from kvcheck.report.text import describe_replay
from kvcheck.search.loop import replay_into
from kvcheck.search.results import Result
from kvcheck.search.sweep import TROUBLES
from kvcheck.workers.pool import Pool

_FOR_ONE_RELEASE = (
    *("baseline_with", "baseline_lib", "baseline_python", "known", "in_process"),
    *("json", "junit", "html", "summary"),
)


def main(
    *,
    paths: list[Path],
    model: Path | None,
    settings: list[str] | None,
    strict: bool,
    self_replay: bool,
    known: Path | None,
    out: Path,
    libs: list[str] | None,
    pythons: list[str] | None,
    **shared: Any,
) -> int:
    libs, pythons = [*dict.fromkeys(libs or ())], pythons or []
    if "" in (*libs, *pythons):  # as from a shell variable that is not set
        raise UsageError(f"--{'lib' if '' in libs else 'python'} is empty")
    shared["lib"] = libs[0] if libs else None
    engines, outputs, files = taken_from(shared, Engines), taken_from(shared | {"out": out}, Outputs), case_files(paths)
    outputs.require_apart_from(*files, known, model)
    is_alone, fixed = files == paths[:1], parse_settings(settings)
    serving = all(map(_is_for_a_server, files))

    def load(file: Path, pool: Pool, lib: str | None) -> Case:
        case = load_case(file, lib=lib)
        case = replace(
            case,
            model=model_source(model, engines.given.get("url")) or case.model,
            strict=case.strict or strict,
            self_replay=case.self_replay or self_replay,
        )
        return level_of(pool.target).with_settings(pool.target, case, fixed)

    if len(libs) > 1 or pythons:
        if stray := [name for name in _FOR_ONE_RELEASE if {**shared, "known": known}.get(name)]:
            raise UsageError(f"--{stray[0].replace('_', '-')} cannot be given with --python, or with a second --lib")
        loaders = {name: functools.partial(load, file) for name, file in zip(_names(files), files, strict=True)}
        return replay_on_each(engines, libs, pythons, loaders, serving=serving)

    choice = engines.choice(serving=serving)
    results = [Result("", name=name) for name in _names(files)]
    case, outcome = Case("", ()), Outcome()
    with engines.pools(choice) as (pool, baseline):
        entries, filer = load_known(known, pool.target) if known else [], Filer(pool, choice, out)
        report = Report(pool.target.name, pool.version, None, results, filer.filed, strict=strict)
        report = replace(report, baseline=baseline.version if baseline else None)
        try:
            for file, result in zip(files, results, strict=True):
                try:
                    with as_usage_errors():
                        case = load(file, pool, engines.given.get("lib"))
                        result.name = case.arch if is_alone else result.name
                        outcome = replay_into(result, pool, case, entries, baseline)
                except TROUBLES as error:
                    if is_alone:
                        raise
                    result.trouble = str(error)
                filer.file(report)
        except KeyboardInterrupt:
            report = replace(report, interrupted=True)
            filer.file(report, with_programs=False)
    report = replace(report, strict=strict or (is_alone and case.strict))
    troubles = filer.errors + outputs.write(report)
    if is_alone:
        outputs.console().out(printable(describe_replay(report, case, outcome)))
    else:
        print_replays(outputs.console(), report)
    return exit_status(report, troubles)


def _is_for_a_server(file: Path) -> bool:
    with contextlib.suppress(*TROUBLES):  # its own row will say what is wrong
        return isinstance(parse_unbuilt(read_text(file)).context, ServerOptions)
    return False


def _names(files: list[Path]) -> list[str]:
    """Their paths, less what all have in common. A finding goes by its folder."""
    places = [file.absolute().parent if file.name == "case.json" else file.absolute() for file in files]
    common = os.path.commonpath([place.parent for place in places])
    return [place.relative_to(common).as_posix() for place in places]
