"""One report from those of several shards, seeds or architectures."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

from kvcheck.errors import UsageError
from kvcheck.report.contents import Report
from kvcheck.search.results import OTHERS, Result

_MOST_NAMED = 8


def merged(reports: Mapping[str, Report]) -> Report:
    """The keys name them. A row is inconclusive if one of its shards is missing or was cut short."""
    (first_name, first), *_ = reports.items()
    parts: dict[str, dict[str, Result]] = {}
    for name, report in reports.items():
        if report.subject != first.subject:
            raise UsageError(f"{name} is of {report.subject}, and {first_name} of {first.subject}")
        for result in report.results:
            parts.setdefault(result.name, {})[name] = result
    results = []
    for row in parts.values():
        _require_same_settings({name: reports[name] for name in row})
        result = functools.reduce(Result.joined, row.values())
        gap = _gap({name: reports[name] for name in row}) if result.name != OTHERS else ""  # a shard may have none
        results.append(replace(result, trouble=result.trouble or gap))
    seeds = {report.seed for report in reports.values()}
    filed = {key: commands for report in reports.values() for key, commands in report.filed.items()}
    seed = first.seed if len(seeds) == 1 else None
    settings = first.settings if all(each.settings == first.settings for each in reports.values()) else None
    return replace(
        first, seed=seed, results=results, filed=filed, interrupted=False, shard=None, settings=settings, sources={}
    )


def _require_same_settings(reports: Mapping[str, Report]) -> None:
    """The shards of one seed add up to a run only if they are shares of the same one."""
    firsts: dict[int | None, str] = {}
    for name, report in reports.items():
        if report.shard and report.shard[1] > 1:
            other = firsts.setdefault(report.seed, name)
            ours, theirs = ({"strict": each.strict, **(each.settings or {})} for each in (report, reports[other]))
            for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                values = f"{ours.get(key)} and {theirs.get(key)}"
                raise UsageError(f"{name} and {other} are shards of different runs: for {key}, they have {values}")


def _gap(reports: Mapping[str, Report]) -> str:
    """What is missing from the reports that have one row."""
    seen: dict[tuple[int | None, int, int], str] = {}
    for name, report in reports.items():
        if report.shard and (other := seen.setdefault((report.seed, *report.shard), name)) != name:
            raise UsageError(f"{other} and {name} have the same cases: the same seed, shard and architecture")
    gaps = [f"{name} was cut short" for name, report in reports.items() if report.interrupted]
    for seed, n in dict.fromkeys((seed, n) for seed, _, n in seen):
        missing = (i for i in range(1, n + 1) if (seed, i, n) not in seen)
        gaps += [f"shard {i}/{n} is missing" for i in itertools.islice(missing, _MOST_NAMED)]
    return "; ".join(dict.fromkeys(gaps))
