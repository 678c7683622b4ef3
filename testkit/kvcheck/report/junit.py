"""A report as JUnit XML."""

from xml.etree import ElementTree

from kvcheck.errors import printable
from kvcheck.report.contents import Report
from kvcheck.report.devices import describe_run
from kvcheck.report.scope import describe_doubt, describe_known, describe_quirks
from kvcheck.report.text import describe_comparison, describe_fault
from kvcheck.search.results import Verdict


def as_junit(report: Report) -> str:
    """A test case for each row."""
    all_faults = report.faults
    verdicts = [result.verdict for result in report.results]
    counts = {
        "tests": len(verdicts),
        "failures": verdicts.count(Verdict.FAILED),
        "errors": verdicts.count(Verdict.INCONCLUSIVE),
        "skipped": verdicts.count(Verdict.SKIPPED),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name=f"kvcheck {report.target}"
    )
    for result in report.results:
        test = ElementTree.SubElement(
            suite, "testcase", classname=f"kvcheck.{report.target}", name=result.name, time=f"{result.seconds:.3f}"
        )
        if faults := [fault for fault in all_faults if result.name in fault.rows]:
            first = result.findings[0].failure
            failure = ElementTree.SubElement(test, "failure", type=str(first.kind), message=first.message)
            failure.text = "\n\n".join(describe_fault(fault, report) for fault in faults)
        elif result.verdict is Verdict.INCONCLUSIVE:
            ElementTree.SubElement(test, "error", type="inconclusive", message=describe_doubt(result))
        elif result.verdict is Verdict.SKIPPED:
            ElementTree.SubElement(test, "skipped", message=describe_doubt(result))
    notes = (*describe_run(report), *describe_comparison(report), *describe_known(report), *describe_quirks(report))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(notes)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return printable(f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')  # XML forbids control characters
