"""A report as JUnit XML."""

import re
from xml.etree import ElementTree

from kvcheck.report.contents import Report
from kvcheck.report.text import describe_entry
from kvcheck.search.results import Conclusion


def as_junit(report: Report) -> str:
    """A test case for each architecture."""
    verdicts = [result.verdict for result in report.results]
    counts = {
        "tests": len(verdicts),
        "failures": verdicts.count(Conclusion.FAILED),
        "errors": 0,
        "skipped": verdicts.count(Conclusion.SKIPPED),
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
        elif result.verdict is Conclusion.SKIPPED:
            ElementTree.SubElement(test, "skipped", message="; ".join(result.unsupported) or "nothing was checked")
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    # An engine's stderr can hold control characters, which XML forbids even when escaped.
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        + re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", text)
        + "\n"
    )
