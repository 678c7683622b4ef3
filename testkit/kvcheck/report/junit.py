"""A report as JUnit XML."""

from xml.etree import ElementTree

from kvcheck.errors import printable
from kvcheck.report.contents import Report
from kvcheck.report.text import (
    describe_comparison,
    describe_doubt,
    describe_entry,
    describe_known,
    describe_quirks,
    describe_scope,
)
from kvcheck.search.results import Conclusion


def as_junit(report: Report) -> str:
    """A test case for each row."""
    all_entries = report.entries
    verdicts = [result.verdict for result in report.results]
    counts = {
        "tests": len(verdicts),
        "failures": verdicts.count(Conclusion.FAILED),
        "errors": verdicts.count(Conclusion.INCONCLUSIVE),
        "skipped": verdicts.count(Conclusion.SKIPPED),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name=f"kvcheck {report.target}"
    )
    for result in report.results:
        test = ElementTree.SubElement(
            suite, "testcase", classname=f"kvcheck.{report.target}", name=result.name, time=f"{result.seconds:.3f}"
        )
        if entries := [entry for entry in all_entries if result.name in entry.rows]:
            first = result.findings[0].failure
            failure = ElementTree.SubElement(test, "failure", type=str(first.kind), message=first.message)
            failure.text = "\n\n".join(describe_entry(entry, report) for entry in entries)
        elif result.verdict is Conclusion.INCONCLUSIVE:
            ElementTree.SubElement(test, "error", type="inconclusive", message=describe_doubt(result))
        elif result.verdict is Conclusion.SKIPPED:
            ElementTree.SubElement(test, "skipped", message=describe_doubt(result))
    notes = (*describe_scope(report), *describe_comparison(report), *describe_known(report), *describe_quirks(report))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(notes)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return printable(f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')  # XML forbids control characters
