"""The JSON report. Its keys are a stored format, so each is written out here or in `rows`. `reading` is its inverse."""

import json
import math
from dataclasses import asdict
from typing import Any

from kvcheck.cases.files import case_to_json, op_to_json
from kvcheck.findings.finding import Finding
from kvcheck.report.contents import Fault, Report
from kvcheck.report.lanes import as_runs
from kvcheck.report.rows import as_row, checks_as_json, known_as_json
from kvcheck.report.wording import sentence

FORMAT = 1


def as_json(report: Report) -> str:
    data = {
        "format": FORMAT,
        "verdict": report.verdict,
        "findings": [_fault(fault) for fault in report.faults],
        **{name: [_fault(fault) for fault in faults] for name, faults in report.comparison.items()},
        **_keys(report, "target", "version", "baseline", "seed", "shard", "settings", "strict", "interrupted"),
        "results": [as_row(result) for result in report.results],
        "checks": checks_as_json(report.checks),
        "known": known_as_json(report.known),
        "gone": [{"reason": entry.reason} for entry in report.gone],
        "quirks": report.quirks,
    }
    if report.sources:
        data["sources"] = report.sources
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def _fault(fault: Fault) -> dict[str, Any]:
    return {
        "archs": [finding.case.arch for finding in fault.findings],
        **_finding(fault.finding),
        **_keys(fault.commands, "replay", "standalone", "confirmed", "doubt", "issue"),
        "pictures": [{name: [*as_runs(lane)] for name, lane in each.items()} for each in fault.finding.pictures],
        "also": [_finding(finding) for finding in fault.findings[1:]],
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
        **_keys(finding, "row", "n_ops_before", "n_cases", "flaky", "carried_to", "rates"),
        "title": sentence(finding),
        "catalogued": finding.catalogued and asdict(finding.catalogued),
        "on_device": finding.on_device and asdict(finding.on_device),
        "case": case_to_json(finding.case),
        "steps": [
            {"op": op_to_json(step.op), **_keys(step, "status", "note", "probe")} for step in finding.outcome.steps
        ],
        "replays": dict(zip(("failed", "run"), finding.replays, strict=True)),
        "in_baseline": other
        and {"failure": other.failure and _keys(other.failure, "kind", "message"), "unsupported": other.unsupported},
    }


def _keys(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
