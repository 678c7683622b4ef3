"""`kvcheck run`."""

import re
from pathlib import Path
from typing import Any

from rich.console import Console

from kvcheck.commands import complain
from kvcheck.commands.outputs import Outputs, exit_status
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.findings.known import append_known, load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.models.catalogue import arch_like, canonical_name, open_model
from kvcheck.models.served import SERVED
from kvcheck.report.contents import Report
from kvcheck.report.filing import Filer
from kvcheck.report.terminal import print_report, progress
from kvcheck.search.loop import Search, take_turns
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import grouped
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target
from kvcheck.targets.setup import build_of, format_of
from kvcheck.workers.pool import Pool
from kvengine import EngineError

ONE_OF_EACH_KIND = ("llama", "gemma3", "deepseek32", "mamba2", "granitehybrid")
_AT_ONCE = 4
"""How many architectures take turns. More would push each other's models out of the caches."""


def main(
    *,
    archs: list[str] | None,
    target: str,
    backend: str,
    lib: str | None,
    url: str | None,
    model: Path | None,
    settings: list[str] | None,
    seed: int,
    examples: int | None,
    time: float | None,
    jobs: int,
    shard: str,
    length: int,
    timeout: float,
    in_process: bool,
    strict: bool,
    self_replay: bool,
    known: Path | None,
    write_known: Path | None,
    out: Path,
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
) -> int:
    outputs = Outputs(out, json_file, junit, html, write_known)
    outputs.require_apart_from(known, model)
    fixed = parse_settings(settings) | model_source(model, url)
    options = SearchOptions(seed=seed, examples=examples, seconds=time, shard=_parse_shard(shard))
    sources = dict.fromkeys(filter(None, (known, write_known if write_known and write_known.is_file() else None)))
    choice, console = TargetChoice(target, backend.lower(), lib, url), outputs.console()
    interrupted, troubles = False, list[object]()
    with Pool(choice, jobs=jobs, timeout=timeout, isolate=not in_process) as pool:
        options, filer = options.for_target(pool.target), Filer(pool, choice, out)
        entries = [entry for source in sources for entry in load_known(source, pool.target)]
        recipes = [Recipe(name, fixed, length, strict, self_replay) for name in _names(archs, fixed, pool.target)]
        searches = [Search(pool, recipe, options, entries) for recipe in recipes]
        results = [search.result for search in searches]
        try:
            with as_usage_errors():
                _search(searches, options, console, filer)
        except KeyboardInterrupt:
            interrupted = True
        except (UsageError, EngineError, OSError) as error:
            if not any(result.n_cases or result.findings for result in results):
                raise
            troubles.append(error)  # what was found before it still counts

    report = Report(*results[0].target, seed, results, filer.entries(results), strict, interrupted)
    n_cases = {search.result.arch: search.result.n_cases for search in searches if search.is_usual}
    troubles += filer.errors + outputs.write(
        report, lambda path: append_known(path, pool.target, grouped(results), n_cases)
    )
    print_report(console, report)
    if entries and not report.known and not report.gone:
        complain(f"note: no known finding is for {report.target} {report.version} and these architectures")
    return exit_status(report, troubles)


def _search(searches: list[Search], options: SearchOptions, console: Console, filer: Filer) -> None:
    for first in range(0, len(searches), _AT_ONCE):
        group = searches[first : first + _AT_ONCE]
        with progress(console, [search.result for search in group], options.n_cases) as update:
            for result in take_turns(group, options.seconds and options.seconds * len(group) / len(searches)):
                filer.file(result)
                update(result)
        for search in group:
            search.measure_bluntness()


def _names(archs: list[str] | None, fixed: dict[str, Any], target: Target) -> list[str]:
    build = build_of(target)
    if "path" in fixed:
        return archs or [open_model(Path(fixed["path"]), build).arch]
    if SERVED in fixed:
        return [SERVED]
    if "like" in fixed:
        return archs or [arch_like(Path(fixed["like"]), build)]
    return list(dict.fromkeys(canonical_name(arch, format_of(target), build) for arch in archs or ONE_OF_EACH_KIND))


def _parse_shard(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)) is None:
        raise UsageError(f"--shard takes two numbers, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
