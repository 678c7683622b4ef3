"""A report as a short summary, for the page of a CI job."""

import re
from collections.abc import Iterable

from kvcheck.errors import printable
from kvcheck.report.contents import Report
from kvcheck.report.devices import describe_run
from kvcheck.report.scope import CUT_SHORT, describe_known
from kvcheck.report.text import describe_comparison, describe_fault, describe_verdict, table_of
from kvcheck.report.wording import in_words, sentence


def as_markdown(report: Report) -> str:
    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in table_of(report))
    table = "\n".join((header, "|---" * len(table_of(report)[0]) + "|", *rows))
    parts = [f"## kvcheck: {escaped(describe_verdict(report))}"]
    parts += [f"**{CUT_SHORT}**"] if report.is_cut_short else []
    for number, fault in enumerate(report.faults, 1):
        heading = f"{number}. {sentence(fault.finding)} Seen on {in_words(fault.places)}."
        parts += [f"### {escaped(heading)}", _folded("Steps and commands", fenced(describe_fault(fault, report)))]
    parts += [_bullets(describe_comparison(report)), _folded("Every row", table) if report.is_wide else table]
    parts += [_folded("What was checked", _bullets((*describe_run(report), *describe_known(report))))]
    return printable("\n\n".join(filter(None, parts)) + "\n")


def escaped(text: str) -> str:
    """As one line of plain text."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * (max(map(len, re.findall("`+", text + " ``"))) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)


def _folded(name: str, body: str) -> str:
    return f"<details><summary>{name}</summary>\n\n{body}\n\n</details>"
