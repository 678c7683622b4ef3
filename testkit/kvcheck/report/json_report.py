"""The JSON report. Its keys are a stored format, so each is written out here. `reading` is its inverse."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from kvcheck.cases.files import case_to_json, op_to_json
from kvcheck.cases.picture import Mark
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.report.contents import Entry, Report
from kvcheck.report.text import describe_doubt
from kvcheck.search.results import Result

FORMAT = 1


def as_json(report: Report) -> str:
    data = {
        "format": FORMAT,
        "verdict": report.verdict,
        "findings": [_entry(entry) for entry in report.entries],
        **{name: [_entry(entry) for entry in entries] for name, entries in report.comparison.items()},
        **_keys(report, "target", "version", "baseline", "seed", "shard", "strict", "interrupted"),
        "results": [_result(result) for result in report.results],
        "known": _known(report.known),
        "gone": [{"reason": entry.reason} for entry in report.gone],
        "quirks": report.quirks,
    }
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def _known(counts: Mapping[Known, int]) -> list[dict[str, Any]]:
    return [{**_keys(entry, "number", "reason", "rate"), "n_cases": count} for entry, count in counts.items()]


def _result(result: Result) -> dict[str, Any]:
    return {
        **_keys(result, "name", "arch", "memory", "oracle", "verdict", "n_cases", "seconds", "reached", "blunt"),
        **_keys(result, "unsupported", "n_unopened", "n_excused", "n_lost", "untried", "not_sent", "trouble"),
        **_keys(result.tally, "n_ops", "n_decodes", "n_near_ties", "error", "tolerance"),
        "extremes": result.tally.extremes._asdict(),
        "why": describe_doubt(result) or (result.findings[0].failure.message if result.findings else None),
        "other_arithmetic": [{"settings": names, "n_cases": n} for names, n in result.other_arithmetic.items()],
        "essential": list(result.essential),
        "known": _known(result.known),
        **{
            key: _known({entry: result.known[entry] for entry in getattr(result, key)})
            for key in ("gone", "too_common")
        },
    }


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "archs": [finding.case.arch for finding in entry.findings],
        **_finding(entry.finding),
        **_keys(entry.commands, "replay", "standalone", "confirmed", "doubt", "issue"),
        "pictures": [{name: [*_runs(lane)] for name, lane in each.items()} for each in entry.finding.pictures],
        "also": [_finding(finding) for finding in entry.findings[1:]],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    pattern, failure, other = finding.pattern, finding.failure, finding.in_baseline
    return {
        **_keys(failure, "kind", "message", "details", "explanation", "cause", "seq", "pos", "allowed", "leaks"),
        "error": failure.error if math.isfinite(failure.error or 0) else None,
        "pattern": {
            **_keys(pattern, "ops", "when", "batching", "message", "flaky"),
            **{key: sorted(getattr(pattern, key)) for key in ("kinds", "reached", "causes")},
        },
        **_keys(finding, "row", "n_ops_before", "n_cases", "flaky"),
        "case": case_to_json(finding.case),
        "steps": [
            {"op": op_to_json(step.op), **_keys(step, "status", "note", "probe")} for step in finding.outcome.steps
        ],
        "replays": dict(zip(("failed", "run"), finding.replays, strict=True)),
        "in_baseline": other
        and {"failure": other.failure and _keys(other.failure, "kind", "message"), "unsupported": other.unsupported},
    }


def _runs(lane: Mapping[int, Mark]) -> Iterator[str]:
    """Positions in a row with one mark, as "first last shade letter meaning"."""
    for (_, mark), run in itertools.groupby(enumerate(sorted(lane)), lambda at: (at[1] - at[0], lane[at[1]])):
        positions = [pos for _, pos in run]
        yield f"{positions[0]} {positions[-1]} {mark.shade.name.lower()} {mark.letter} {mark.meaning}"


def _keys(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
