"""`kvcheck run`."""

import re
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from kvcheck.commands import complain, taken_from
from kvcheck.commands.engines import Engines
from kvcheck.commands.outputs import Outputs, exit_status
from kvcheck.commands.progress import Progress, settings_of
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.commands.subjects import ALL, subjects
from kvcheck.errors import UsageError
from kvcheck.findings.known import append_known, load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.report.contents import Report
from kvcheck.report.filing import Filer
from kvcheck.report.terminal import print_report, progress
from kvcheck.search.options import SearchOptions, stages_named
from kvcheck.search.results import OTHERS, Result
from kvcheck.search.sweep import Sweep, other_faults
from kvcheck.search.timing import time_limit


def main(
    *,
    archs: list[str] | None,
    model: Path | None,
    settings: list[str] | None,
    seed: int,
    quick: bool,
    stages: str | None,
    examples: int | None,
    time: float | None,
    jobs: str,
    shard: str,
    length: int,
    strict: bool,
    self_replay: bool,
    resume: bool,
    known: Path | None,
    out: Path,
    verbose: bool,
    **shared: Any,
) -> int:
    start = monotonic()
    engines, outputs, words = taken_from(shared, Engines), taken_from(shared | {"out": out}, Outputs), archs or []
    outputs.require_apart_from(known, model)
    recipe = Recipe(
        "",
        parse_settings(settings) | model_source(model, engines.given.get("url")),
        length,
        strict=strict,
        self_replay=self_replay,
    )
    options = SearchOptions(seed=seed, examples=examples, seconds=time, shard=_parse_shard(shard))
    options = replace(options, stages=stages_named(stages, quick=quick))
    choice, console = engines.choice(), outputs.console()
    with engines.pools(choice, engines.n_jobs(jobs, real_model=model is not None)) as (pool, baseline):
        if ALL in map(str.lower, words) and not (examples or time or options.stages):
            options = replace(options, examples=options.first_pass(pool.target))
        options, rows = options.for_target(pool.target), subjects(words, recipe, pool.target)
        sources = dict.fromkeys(filter(None, (known, outputs.earlier_known)))
        entries = [entry for source in sources for entry in load_known(source, pool.target)]
        filer, other = Filer(pool, choice, out), baseline.version if baseline else None
        results = [Result(subject.recipe.arch, name=name) for name, subject in rows.items()]
        if not words and other_faults(pool.target, rows, options):
            results.append(Result(OTHERS))
        # Until its end, a run is one that has been cut short.
        report = Report(pool.target.name, pool.version, seed, results, filer.filed, strict=strict, baseline=other)
        asked = settings_of(recipe, choice, known)
        sizes = {"examples": options.examples, "stages": [*map(str, options.stages or ())]}
        report = replace(report, interrupted=True, shard=options.shard, settings=asked | sizes)
        named = [*choice.arguments.values(), *engines.given_to_baseline.values(), engines.baseline_python]
        named += [value for subject in rows.values() for value in subject.recipe.fixed.values()]
        identity = (report.subject, asked, named, [*rows], seed, options.shard)
        saved = Progress(outputs, out, identity, [pool, baseline] if baseline else [pool], named)
        if resume and "url" in choice.arguments:
            raise UsageError("--resume cannot tell whether the server at --url has changed. Use another --seed instead")
        if resume and (earlier := saved.earlier()):
            results[:] = [result.resumed() for result in earlier.results]
            filer.filed |= {key: commands for key, commands in earlier.filed.items() if commands.issue}
        try:
            seconds = time and time - sum(result.seconds for result in results)
            with time_limit(seconds, start, pool, baseline) as deadline, progress(console, results) as show:
                for result in Sweep(pool, rows, options, results, entries, baseline, deadline).run():
                    filer.file(report)
                    saved.tick(report)
                    show(result)
                saved.note_files()
            report = replace(report, interrupted=False)
        except KeyboardInterrupt:
            pass
        filer.file(report, with_programs=False)

    is_sweep = resume or report.is_wide or not all(subject.is_named for subject in rows.values())
    if all(result.trouble and not result.n_cases and not result.findings for result in report.searched):
        saved.end(None)
        raise UsageError(results[0].trouble)
    n_cases = {result.name: result.n_drawn for result in report.searched if rows[result.name].recipe.is_usual}
    troubles = filer.errors + outputs.write(
        report,
        lambda path: append_known(path, pool.target, [fault.findings for fault in report.faults], n_cases),
    )
    troubles += saved.end(report if is_sweep or report.interrupted else None)
    if entries and not report.known and not report.gone:
        complain(f"note: no known finding is for {report.target} {report.version} and these architectures")
    print_report(console, report, verbose=verbose)
    return exit_status(report, troubles)


def _parse_shard(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)) is None:
        raise UsageError(f"--shard takes two numbers, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
