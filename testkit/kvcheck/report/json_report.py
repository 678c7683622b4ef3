"""The JSON report. Its keys are a stored format, so each is written out here."""

import json
from typing import Any

from kvcheck.cases.files import case_to_json, op_to_json
from kvcheck.report.contents import Entry, Report
from kvcheck.report.text import describe_doubt
from kvcheck.search.results import Result

FORMAT = 1


def as_json(report: Report) -> str:
    data = {
        "format": FORMAT,
        "findings": [_finding(entry) for entry in report.entries],
        "target": report.target,
        "version": report.version,
        "seed": report.seed,
        "interrupted": report.interrupted,
        "results": [_result(result) for result in report.results],
        "known": [{"reason": entry.reason, "n_cases": count} for entry, count in report.known.items()],
        "gone": [{"reason": entry.reason} for entry in report.gone],
        "quirks": report.quirks,
    }
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    names = ("arch", "memory", "oracle", "verdict", "n_cases", "seconds", "reached", "blunt", "unsupported")
    counts = ("n_ops", "n_decodes", "n_near_ties", "error", "tolerance")
    return {
        **_keys(result, *names, "n_excused", "untried"),
        **_keys(result.tally, *counts),
        "extremes": result.tally.extremes._asdict(),
        "why": describe_doubt(result) or (result.findings[0].failure.message if result.findings else None),
        "other_arithmetic": [{"settings": names, "n_cases": n} for names, n in result.other_arithmetic.items()],
    }


def _finding(entry: Entry) -> dict[str, Any]:
    finding = entry.finding
    return {
        "archs": entry.archs,
        **_keys(finding.failure, "kind", "message", "details", "explanation", "cause", "seq", "pos"),
        "pattern": _keys(finding.pattern, "ops", "when", "batching"),
        "n_ops_before": finding.n_ops_before,
        "case": case_to_json(finding.case),
        "steps": [
            {"op": op_to_json(step.op), **_keys(step, "status", "note", "probe")} for step in finding.outcome.steps
        ],
        "replay": entry.replay,
        "standalone": entry.standalone,
        "confirmed": entry.confirmed,
        "flaky": finding.flaky,
        "replays": dict(zip(("failed", "run"), finding.replays, strict=True)),
    }


def _keys(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
