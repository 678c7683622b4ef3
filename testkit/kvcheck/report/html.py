"""A report as one HTML page that needs nothing else, not even a script."""

from html import escape

from kvcheck.cases.files import format_case
from kvcheck.cases.outcome import Status
from kvcheck.cases.picture import Mark, Picture
from kvcheck.errors import printable
from kvcheck.report.contents import Fault, Report
from kvcheck.report.devices import describe_device, describe_run
from kvcheck.report.scope import CUT_SHORT, describe_known, describe_quirks
from kvcheck.report.text import (
    describe_baseline,
    describe_citation,
    describe_commands,
    describe_in_a_line,
    describe_replays,
    describe_setup,
    describe_verdict,
    drawn_steps,
    table_of,
)
from kvcheck.report.wording import in_words, sentence
from kvcheck.search.results import Result, Verdict

_MOST_COLUMNS = 48
_THIN = "thin"
_COMPARED = {
    "fixed": "Fixed: only the baseline fails, or it reuses less",
    "old": "Old: the baseline fails too",
    "unclear": "Too rare to say whether the baseline has them",
}
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --held: #2f6fd0; --faded: #2f6fd055; --new: #e08a00; --bad: #d1242f }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-top: 1px solid var(--line); padding-top: 1.5rem }
h1 { font-size: 1.6rem } h2 { font-size: 1.25rem } a { color: inherit }
.matrix a { text-decoration: none } .matrix td a { color: var(--bad) } .matrix td:first-child { min-width: 14rem }
.matrix :is(th, td):nth-child(n+3) { padding: .3rem .25rem; text-align: center; border-left: 1px solid var(--line) }
.key { columns: 32rem; column-gap: 3rem }
.scroll, pre { overflow-x: auto }
pre { background: #8881; padding: .6rem .8rem; border-radius: 4px }
table { border-collapse: collapse }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
.failed { color: var(--bad); font-weight: 600 } .passed { color: #1a7f37 }
.skipped, .inconclusive, .thin { color: #9a6700 }
.warning { background: #e08a0026; border-left: 4px solid var(--new); padding: .5rem .8rem }
tr.fails { background: #d1242f18 }
.row { display: flex; gap: 1px; white-space: nowrap; font: 11px/18px monospace; margin: 1px 0 }
.row b { width: 4.2em; flex: none; font-weight: normal }
.cell { display: inline-block; flex: none; min-width: 20px; height: 18px; text-align: center; background: #8882;
  font: 11px/18px monospace; border-radius: 2px; padding: 0 1px }
.held { background: var(--held); color: white } .faded { background: var(--faded) }
.new { background: var(--new); color: black } .alert { outline: 2px solid var(--bad); outline-offset: -2px }
.explanation { border-left: 4px solid var(--new); padding-left: .8rem }
"""


def page(title: str, body: str, style: str = "") -> str:
    """`body` is HTML."""
    return printable(
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style>\n{body}</html>\n"
    )


def as_html(report: Report) -> str:
    (subject, *notes), faults = (*describe_run(report), *describe_known(report)), report.faults
    findings = "".join(_finding(number, fault, report) for number, fault in enumerate(faults, 1))
    return page(
        f"kvcheck: {report.target} {report.version}",
        f"<h1>kvcheck: {escape(subject)}</h1>{_top(report)}{_matrix(report, faults)}{findings}"
        f"{_comparison(report)}<h2>What was checked</h2>{_summary(report)}{_list(notes)}\n"
        f"<h2>How often each state was reached</h2>{_reached(report)}"
        f"{''.join(f'<p>{escape(line)}</p>' for line in describe_quirks(report))}",
    )


def _top(report: Report) -> str:
    """Green is for a run that has been thorough everywhere."""
    thin = [result.name for result in report.searched if _shade(result) == _THIN]
    warnings = [CUT_SHORT] if report.is_cut_short else []
    warnings += [f"Too few cases ran on {in_words(thin)} for a pass to say much."] if thin else []
    shade = _THIN if warnings and report.verdict is Verdict.PASSED else report.verdict
    lines = [f'<p class="warning">{escape(warning)}</p>' for warning in warnings]
    return "".join((*lines, f'<p class="{shade}">{escape(describe_verdict(report))}</p>\n'))


def _shade(result: Result) -> str:
    return _THIN if result.verdict is Verdict.PASSED and result.is_thin else result.verdict


def _verdict_cell(result: Result) -> str:
    words = result.verdict.value
    if _shade(result) == _THIN:
        words = "nothing new" if result.is_only_catalogue else "nothing found, in few cases"
    return f'<td class="{_shade(result)}">{words}</td>'


def _matrix(report: Report, faults: list[Fault]) -> str:
    """Rows with the same findings share a line, so that a sweep of hundreds fits on a screen or two."""
    if len(report.results) == 1:
        return ""
    lines: dict[tuple[str, tuple[bool, ...]], list[str]] = {}
    for result in report.results:
        marks = tuple(result.name in fault.rows for fault in faults)
        lines.setdefault((_verdict_cell(result), marks), []).append(result.name)
    links = [f'<a href="#finding-{n}" title="{escape(sentence(e.finding))}">' for n, e in enumerate(faults, 1)]
    head = "".join(f"<th>{link}{number}</a></th>" for number, link in enumerate(links, 1))
    rows = [
        f"<tr>{_cells(', '.join(names))}{verdict}"
        + "".join(f"<td>{link}&#9679;</a></td>" if has else "<td></td>" for link, has in zip(links, marks, strict=True))
        + "</tr>\n"
        for (verdict, marks), names in sorted(lines.items(), key=lambda line: line[0][1], reverse=True)
    ]
    key = "".join(
        f"<li>{link}{escape(sentence(fault.finding))}</a> <small>{escape(in_words(fault.places, 3))}</small></li>"
        for link, fault in zip(links, faults, strict=True)
    )
    table = (
        f'<table class="matrix"><tr><th>{report.row_heading}</th><th>verdict</th>{head}</tr>\n{"".join(rows)}</table>'
    )
    return f'<div class="scroll">{table}</div><ol class="key">{key}</ol>\n'


def _comparison(report: Report) -> str:
    sections = ""
    for name, faults in report.comparison.items():
        sections += f"<h2>{_COMPARED[name]}</h2>" if faults else ""
        for fault in faults:
            summary = f"On {in_words(fault.places)}: {describe_in_a_line(fault.finding)}"
            steps = (describe_setup(fault.finding.case), *drawn_steps(fault.finding), fault.finding.failure.message)
            sections += _folded(summary, "\n".join((*steps, "", format_case(fault.finding.case))))
    return sections


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>\n"


def _list(lines: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _table(header: list[str], rows: list[str]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in header)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{"".join(rows)}</table></div>\n'


def _cells(*texts: object) -> str:
    return "".join(f"<td>{escape(str(text))}</td>" for text in texts)


def _summary(report: Report) -> str:
    header, *rows = table_of(report)
    pairs = zip(rows, report.results, strict=True)
    lines = (f"<tr>{_cells(*row[:4])}{_verdict_cell(result)}{_cells(*row[5:])}</tr>\n" for row, result in pairs)
    return _table(list(header), list(lines))


def _reached(report: Report) -> str:
    rows = [
        f"<tr>{_cells(r.name, *(r.reached.get(state, '-') for state in report.states))}</tr>\n" for r in report.searched
    ]
    return _table([report.row_heading, *report.states], rows)


def _finding(number: int, fault: Fault, report: Report) -> str:
    case, outcome, failure = fault.finding.case, fault.finding.outcome, fault.finding.failure
    lanes = [lane for picture in fault.finding.pictures for lane in picture.values()]
    columns = sorted({pos for lane in lanes for pos in sorted(lane)[-_MOST_COLUMNS - 1 :]})
    marks = {mark.meaning: mark for lane in lanes for mark in lane.values()}
    legend = " ".join(_cell(mark, meaning) for meaning, mark in marks.items())
    if columns and columns[-1] < _MOST_COLUMNS:
        columns = list(range(columns[-1] + 1))
    rows = []
    for i, step in enumerate(outcome.steps):
        result = "fails" if step.status is Status.FAILED else f"{step.status}: {step.note}".removesuffix(": ")
        cells = _cells("probe" if step.probe else i + 1, step.op, result)
        held = _lanes(fault.finding.pictures[i], columns) if lanes else ""
        rows.append(f'<tr class="{"fails" if step.status is Status.FAILED else ""}">{cells}<td>{held}</td></tr>\n')
    facts = f"{describe_setup(case)}. Found in {', '.join(fault.places)}. " + describe_baseline(
        fault.finding, report.baseline
    )
    folded = {"The case file": format_case(case), "What the engine said": failure.details}
    return (
        f'<section id="finding-{number}"><h2>{number}. {escape(sentence(fault.finding))}</h2><p>{escape(facts)}</p>\n'
        f'<p class="failed">{escape(failure.message)}</p>'
        + (f'<p class="explanation">{escape(failure.explanation)}</p>' if failure.explanation else "")
        + (f"<p>{escape(describe_device(fault.finding))}</p>" if fault.finding.on_device else "")
        + (f"<p>{escape(describe_citation(fault.finding))}</p>" if fault.finding.catalogued else "")
        + _table(["step", "operation", "result", "what the memory should hold afterwards"], rows)
        + (f"<p>Each cell is a position: {legend}</p>" if legend else "")
        + f"<p>{describe_replays(fault.finding)}</p>"
        + "".join(f"<pre>{escape(command)}</pre>" for command in describe_commands(fault.commands))
        + "".join(_folded(name, text) for name, text in folded.items() if text)
        + "</section>\n"
    )


def _lanes(picture: Picture, columns: list[int]) -> str:
    more = "…" if len(columns) > _MOST_COLUMNS else ""
    rows = {
        name: "".join(_cell(lane.get(pos), pos) for pos in columns[-_MOST_COLUMNS:]) for name, lane in picture.items()
    }
    return (
        "".join(f'<div class="row"><b>{escape(name)}</b>{more}{row}</div>' for name, row in rows.items()) or "nothing"
    )


def _cell(mark: Mark | None, text: object) -> str:
    return f'<span class="cell {mark.shade.name.lower() if mark else ""}">{escape(str(text)) if mark else ""}</span>'
