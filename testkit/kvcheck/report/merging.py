"""One report from those of several shards, seeds or architectures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding
from kvcheck.report.contents import Report
from kvcheck.search.results import Result, shape_of


def merged(reports: Mapping[str, Report]) -> Report:
    """The keys name them. A row is inconclusive if one of its shards is missing or was cut short."""
    (first_name, first), *_ = reports.items()
    parts: dict[str, dict[str, Result]] = {}
    for name, report in reports.items():
        if (theirs := _subject(report)) != (ours := _subject(first)):
            raise UsageError(f"{name} is of {theirs}, and {first_name} of {ours}")
        for result in report.results:
            parts.setdefault(result.name, {})[name] = result
    results = []
    for row in parts.values():
        result = _sum(list(row.values()))
        results.append(replace(result, trouble=result.trouble or _gap({name: reports[name] for name in row})))
    seeds = {report.seed for report in reports.values()}
    filed = {key: commands for report in reports.values() for key, commands in report.filed.items()}
    seed = first.seed if len(seeds) == 1 else None
    return replace(first, seed=seed, results=results, filed=filed, interrupted=False, shard=None)


def _subject(report: Report) -> str:
    return f"{report.target} {report.version}" + f" against {report.baseline}" * bool(report.baseline)


def _gap(reports: Mapping[str, Report]) -> str:
    """What is missing from the reports that have one row."""
    seen: dict[tuple[int | None, int, int], str] = {}
    for name, report in reports.items():
        if report.shard and (other := seen.setdefault((report.seed, *report.shard), name)) != name:
            raise UsageError(f"{other} and {name} have the same cases: the same seed, shard and architecture")
    gaps = [f"{name} was cut short" for name, report in reports.items() if report.interrupted]
    gaps += [f"shard {i}/{n} is missing" for seed, _, n in seen for i in range(1, n + 1) if (seed, i, n) not in seen]
    return "; ".join(dict.fromkeys(gaps))


def _sum(results: Sequence[Result]) -> Result:
    total, *rest = sorted(results, key=lambda result: not result.memory)  # one that never started knows no states
    for other in rest:
        counts = ("n_cases", "seconds", "tally", "unsupported", "n_unopened", "n_excused", "n_lost", "other_arithmetic")
        total = replace(
            total,
            **{name: getattr(total, name) + getattr(other, name) for name in counts},
            reached={state: n + other.reached.get(state, 0) for state, n in total.reached.items()},
            known=Counter({each: total.known[each] + other.known[each] for each in (*total.known, *other.known)}),
            too_common=list(dict.fromkeys((*total.too_common, *other.too_common))),
            untried=[each for each in total.untried if each in other.untried or not other.memory],
            trouble=total.trouble or other.trouble,
            findings=_joined(total.findings, other.findings),
            old=_joined(total.old, other.old),
            fixed=_joined(total.fixed, other.fixed),
        )
    return total


def _joined(ours: Sequence[Finding], theirs: Sequence[Finding]) -> list[Finding]:
    joined = list(ours)
    for finding in theirs:
        same = [i for i, each in enumerate(ours) if shape_of(each) == shape_of(finding)]
        if same := [i for i in same if ours[i].failure.cause == finding.failure.cause] or same:
            joined[same[0]] = joined[same[0]].merged(finding)
        else:
            joined.append(finding)
    return joined
