"""`kvcheck run`."""

import re
from pathlib import Path
from typing import Any

from rich.console import Console

from kvcheck.commands import FINDINGS, INTERRUPTED, PASSED
from kvcheck.commands.outputs import ReportFiles, require_writable
from kvcheck.commands.settings import model_source, parse_settings
from kvcheck.errors import UsageError
from kvcheck.findings.known import append_known, load_known
from kvcheck.generate.recipe import Recipe
from kvcheck.models.catalogue import arch_like, canonical_name, open_model
from kvcheck.models.served import SERVED
from kvcheck.report.contents import compile_report
from kvcheck.report.terminal import print_report, progress
from kvcheck.search.loop import Search, take_turns
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Conclusion, grouped
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target
from kvcheck.targets.setup import build_of, format_of
from kvcheck.workers.pool import Pool

ONE_OF_EACH_KIND = ("llama", "gemma3", "mamba2", "granitehybrid")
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
    strict: bool,
    self_replay: bool,
    known: Path | None,
    write_known: Path | None,
    out: Path,
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
) -> int:
    files = ReportFiles(json_file, junit, html)
    require_writable(out, "--out", folder=True)
    require_writable(write_known, "--write-known")
    fixed = parse_settings(settings)
    fixed |= model_source(model, url)
    options = SearchOptions(seed=seed, examples=examples, seconds=time, shard=_parse_shard(shard))
    sources = dict.fromkeys(filter(None, (known, write_known if write_known and write_known.exists() else None)))
    entries = [entry for source in sources for entry in load_known(source)]

    choice, console, interrupted = TargetChoice(target, backend.lower(), lib, url), Console(highlight=False), False
    with Pool(choice, jobs=jobs, timeout=timeout) as pool:
        options = options.for_target(pool.target)
        recipes = [Recipe(name, fixed, length, strict, self_replay) for name in _names(archs, fixed, pool.target)]
        searches = [Search(pool, recipe, options, entries) for recipe in recipes]
        try:
            for first in range(0, len(searches), _AT_ONCE):
                group = searches[first : first + _AT_ONCE]
                with progress(console, [search.result for search in group], options.n_cases) as update:
                    for result in take_turns(group, time and time * len(group) / len(searches)):
                        update(result)
                for search in group:
                    search.measure_bluntness()
        except KeyboardInterrupt:
            interrupted = True

    results = [search.result for search in searches]
    report = compile_report(results, pool.target, choice, out, seed=seed, strict=strict, interrupted=interrupted)
    files.write(report)
    if write_known is not None:
        append_known(write_known, pool.target, grouped(results))
    if entries and not report.known and not report.gone:
        console.out(f"note: no known finding is for {report.target} {report.version} and these architectures")
    print_report(console, report)
    if report.entries or interrupted:
        return FINDINGS if report.entries else INTERRUPTED
    if all(result.verdict is Conclusion.SKIPPED for result in results):
        raise UsageError("nothing was checked")
    return PASSED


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
