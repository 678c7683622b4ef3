"""Reports for programs: JSON and JUnit XML."""

import dataclasses
import json
import re
from typing import Any
from xml.etree import ElementTree

from kvcheck.cases.files import case_to_json
from kvcheck.fuzz.results import Result
from kvcheck.fuzz.wire import step_to_json
from kvcheck.report.run import Entry, Report
from kvcheck.report.text import describe_entry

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
    return {name: getattr(result, name) for name in names} | dataclasses.asdict(result.tally)


def _finding(entry: Entry) -> dict[str, Any]:
    finding, pattern = entry.finding, entry.finding.pattern
    return {
        "archs": entry.archs,
        **dataclasses.asdict(finding.failure),
        "pattern": {"ops": pattern.ops, "when": pattern.when, "batching": pattern.batching},
        "n_ops_before": finding.n_ops_before,
        "case": case_to_json(finding.case),
        "steps": [step_to_json(step) for step in finding.outcome.steps],
        "replay": entry.replay,
        "standalone": entry.standalone,
    }


def as_junit(report: Report) -> str:
    """A test case for each architecture."""
    verdicts = [result.verdict for result in report.results]
    counts = {
        "tests": len(verdicts),
        "failures": verdicts.count("failed"),
        "errors": 0,
        "skipped": verdicts.count("skipped"),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name=f"kvcheck {report.target}"
    )
    for result in report.results:
        test = ElementTree.SubElement(
            suite, "testcase", classname=f"kvcheck.{report.target}", name=result.arch, time=f"{result.seconds:.3f}"
        )
        if entries := [entry for entry in report.entries if result.arch in entry.archs]:
            first = result.findings[0].failure
            failure = ElementTree.SubElement(test, "failure", type=str(first.kind), message=first.message)
            failure.text = "\n\n".join(map(describe_entry, entries))
        elif result.verdict == "skipped":
            ElementTree.SubElement(test, "skipped", message="; ".join(result.unsupported) or "nothing was checked")
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    # An engine's stderr can hold control characters, which XML forbids even when escaped.
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        + re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", text)
        + "\n"
    )
