"""The JSON report. Its keys are a stored format, so each is written out here."""

import json
from typing import Any

from kvcheck.cases.files import case_to_json, op_to_json
from kvcheck.report.contents import Entry, Report
from kvcheck.search.results import Result

FORMAT = 1


def as_json(report: Report) -> str:
    data = {
        "format": FORMAT,
        "target": report.target,
        "version": report.version,
        "seed": report.seed,
        "interrupted": report.interrupted,
        "results": [_result(result) for result in report.results],
        "findings": [_finding(entry) for entry in report.entries],
        "known": [{"reason": entry.reason, "n_cases": count} for entry, count in report.known.items()],
        "gone": [{"reason": entry.reason} for entry in report.gone],
        "quirks": report.quirks,
    }
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    names = ("arch", "memory", "oracle", "verdict", "n_cases", "seconds", "reached", "blunt", "unsupported")
    counts = ("n_ops", "n_decodes", "n_near_ties", "error", "tolerance")
    return _keys(result, *names) | _keys(result.tally, *counts)


def _finding(entry: Entry) -> dict[str, Any]:
    finding = entry.finding
    return {
        "archs": entry.archs,
        **_keys(finding.failure, "kind", "message", "details", "explanation", "seq", "pos"),
        "pattern": _keys(finding.pattern, "ops", "when", "batching"),
        "n_ops_before": finding.n_ops_before,
        "case": case_to_json(finding.case),
        "steps": [
            {"op": op_to_json(step.op), **_keys(step, "status", "note", "probe")} for step in finding.outcome.steps
        ],
        "replay": entry.replay,
        "standalone": entry.standalone,
    }


def _keys(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
