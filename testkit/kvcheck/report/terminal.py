"""The progress display, and a report as the terminal shows it."""

import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from kvcheck.cases.outcome import Extremes
from kvcheck.errors import printable
from kvcheck.report.columns import aligned
from kvcheck.report.contents import Report
from kvcheck.report.text import (
    describe_comparison,
    describe_fault,
    describe_known,
    describe_quirks,
    describe_scope,
    describe_verdict,
    table_of,
)
from kvcheck.search.results import Result

_LOG_EVERY = 5.0
_COLOURS = {"passed": "green", "failed": "bold red", "inconclusive": "bold yellow", "skipped": "yellow"}


@contextmanager
def progress(console: Console, results: Sequence[Result], n_cases: int | None) -> Iterator[Callable[[Result], None]]:
    """A bar on a terminal. In a log, a line every few seconds."""
    columns = BarColumn(16), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, next_line = bar.add_task("", total=n_cases and n_cases * len(results)), time.monotonic() + _LOG_EVERY

        def update(latest: Result) -> None:
            nonlocal next_line
            done, n_ops = sum(r.n_cases for r in results), sum(r.tally.n_ops for r in results)
            line = f"{done} cases, {n_ops:,} operations, {sum(len(r.findings) for r in results)} found"
            bar.update(task, completed=done, description=(line := printable(f"{line}; at {latest.name}")))
            if not console.is_terminal and time.monotonic() > next_line:
                console.out(line)
                next_line = time.monotonic() + _LOG_EVERY

        yield update


def print_report(console: Console, report: Report, *, with_states: bool = True) -> None:
    def show(lines: Iterable[str]) -> None:
        for line in lines:
            console.out(printable(line))

    show(f"\n{number}. {describe_fault(fault, report)}" for number, fault in enumerate(report.faults, 1))
    show(("", *describe_comparison(report)) if report.baseline else ())
    if with_states:
        console.print(_states(report))
        console.print(_extremes(report))
    show(("", *describe_known(report), *describe_scope(report), ""))
    rows = table_of(report)
    for row, line in zip(rows, aligned(rows).splitlines(), strict=True):
        text = Text(printable(f"  {line}"), style="bold" if row is rows[0] else "")
        for verdict, colour in _COLOURS.items():
            text.highlight_regex(f"(?<=  ){verdict}(?=  |$)", colour)
        console.print(text, soft_wrap=True)
    show(("", describe_verdict(report), *describe_quirks(report)))


def _states(report: Report) -> Table:
    rows = {result.name: result.reached for result in report.results}
    if report.is_wide:
        rows = {"in all": {state: sum(each.get(state, 0) for each in rows.values()) for state in report.states}}
    columns = (Column(state.replace(" ", "\n"), justify="right", no_wrap=True) for state in report.states)
    table = Table(Column("states\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for name, reached in rows.items():
        table.add_row(Text(name), *(str(reached.get(state, "-")) for state in report.states))
    return table


def _extremes(report: Report) -> Table:
    rows = {result.name: result.tally.extremes for result in report.results}
    if report.is_wide:
        rows = {"in all": functools.reduce(operator.or_, rows.values())}
    columns = (Column(name, justify="right", no_wrap=True) for name in Extremes._fields)
    table = Table(Column("most\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for name, extremes in rows.items():
        table.add_row(Text(name), *(f"{value:,}" for value in extremes))
    return table
