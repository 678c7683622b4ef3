"""A report as one HTML page that needs nothing else, not even a script."""

from collections import Counter
from html import escape

from kvcheck.cases.files import format_case
from kvcheck.cases.outcome import Status
from kvcheck.cases.picture import Mark, Picture
from kvcheck.errors import printable
from kvcheck.report.contents import Entry, Report
from kvcheck.report.text import (
    describe_commands,
    describe_known,
    describe_quirks,
    describe_replays,
    describe_scope,
    headline,
    worst_error,
)

_MOST_COLUMNS = 48
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --held: #2f6fd0; --faded: #2f6fd055; --new: #e08a00; --bad: #d1242f }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-top: 1px solid var(--line); padding-top: 1.5rem }
h2 small { font-weight: normal }
.scroll, pre { overflow-x: auto }
pre { background: #8881; padding: .6rem .8rem; border-radius: 4px }
table { border-collapse: collapse }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
.failed { color: var(--bad); font-weight: 600 } .passed { color: #1a7f37 } .skipped, .inconclusive { color: #9a6700 }
tr.fails { background: #d1242f18 }
.row { display: flex; gap: 1px; white-space: nowrap; font: 11px/18px monospace; margin: 1px 0 }
.row b { width: 4.2em; flex: none; font-weight: normal }
.cell { display: inline-block; flex: none; min-width: 20px; height: 18px; text-align: center; background: #8882;
  font: 11px/18px monospace; border-radius: 2px; padding: 0 1px }
.held { background: var(--held); color: white } .faded { background: var(--faded) }
.new { background: var(--new); color: black } .alert { outline: 2px solid var(--bad); outline-offset: -2px }
.explanation { border-left: 4px solid var(--new); padding-left: .8rem }
"""


def as_html(report: Report) -> str:
    title = escape(f"kvcheck: {report.target} {report.version}")
    notes = "".join(f"<li>{escape(line)}</li>" for line in (*describe_scope(report)[1:], *describe_known(report)))
    findings = "".join(_finding(number, entry) for number, entry in enumerate(report.entries, 1))
    seed = "" if report.seed is None else f" Seed {report.seed}."
    verdicts = Counter(result.verdict for result in report.results)
    counts = ", ".join(f'<span class="{verdict}">{count} {verdict}</span>' for verdict, count in verdicts.items())
    return printable(
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style>\n<h1>{title}</h1>"
        f"<p>Findings: {len(report.entries)}. Architectures: {counts}.{seed}</p>\n"
        f"{findings}<h2>What was checked</h2>{_summary(report)}<ul>{notes}</ul>\n"
        f"<h2>How often each state was reached</h2>{_reached(report)}"
        f"{''.join(f'<p>{escape(line)}</p>' for line in describe_quirks(report))}</html>\n"
    )


def _table(header: list[str], rows: list[str]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in header)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{"".join(rows)}</table></div>\n'


def _cells(*texts: object) -> str:
    return "".join(f"<td>{escape(str(text))}</td>" for text in texts)


def _summary(report: Report) -> str:
    rows = [
        f"<tr>{_cells(r.arch, r.memory, r.oracle, f'{r.tally.n_ops:,}', worst_error(r))}"
        f'<td class="{r.verdict}">{r.verdict}</td></tr>\n'
        for r in report.results
    ]
    return _table(
        ["architecture", "memory", "oracle", "operations checked", "worst error / tolerance", "verdict"], rows
    )


def _reached(report: Report) -> str:
    rows = [
        f"<tr>{_cells(r.arch, *(r.reached.get(state, '-') for state in report.states))}</tr>\n" for r in report.results
    ]
    return _table(["architecture", *report.states], rows)


def _finding(number: int, entry: Entry) -> str:
    case, outcome, failure = entry.finding.case, entry.finding.outcome, entry.finding.failure
    lanes = [lane for picture in entry.finding.pictures for lane in picture.values()]
    columns = sorted({pos for lane in lanes for pos in lane})
    marks = {mark.meaning: mark for lane in lanes for mark in lane.values()}
    legend = " ".join(_cell(mark, meaning) for meaning, mark in marks.items())
    if columns and columns[-1] < _MOST_COLUMNS:
        columns = list(range(columns[-1] + 1))
    rows = []
    for i, step in enumerate(outcome.steps):
        result = "fails" if step.status is Status.FAILED else f"{step.status}: {step.note}".removesuffix(": ")
        cells = _cells("probe" if step.probe else i + 1, step.op, result)
        held = _lanes(entry.finding.pictures[i], columns) if lanes else ""
        rows.append(f'<tr class="{"fails" * (result == "fails")}">{cells}<td>{held}</td></tr>\n')
    others = f" <small>also in {escape(', '.join(entry.archs[1:]))}</small>" if entry.archs[1:] else ""
    folded = {"The case file": format_case(case), "What the engine said": failure.details}
    return (
        f'<section class="finding"><h2>{number}. {escape(headline(entry.finding))}{others}</h2>\n'
        f'<p class="failed">{escape(failure.message)}</p>'
        + (f'<p class="explanation">{escape(failure.explanation)}</p>' if failure.explanation else "")
        + _table(["step", "operation", "result", "what the memory should hold afterwards"], rows)
        + f"<p>Each cell is a position: {legend}</p>" * bool(legend)
        + f"<p>{describe_replays(entry.finding)}</p>"
        + "".join(f"<pre>{escape(command)}</pre>" for command in describe_commands(entry))
        + "".join(
            f"<details><summary>{name}</summary><pre>{escape(t)}</pre></details>" for name, t in folded.items() if t
        )
        + "</section>\n"
    )


def _lanes(picture: Picture, columns: list[int]) -> str:
    more = "…" * (len(columns) > _MOST_COLUMNS)
    rows = {
        name: "".join(_cell(lane.get(pos), pos) for pos in columns[-_MOST_COLUMNS:]) for name, lane in picture.items()
    }
    return (
        "".join(f'<div class="row"><b>{escape(name)}</b>{more}{row}</div>' for name, row in rows.items()) or "nothing"
    )


def _cell(mark: Mark | None, text: object) -> str:
    return f'<span class="cell {mark.shade.name.lower() if mark else ""}">{escape(str(text)) if mark else ""}</span>'
