"""The progress display and the tables of a run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from kvcheck.cases.outcome import Extremes
from kvcheck.errors import printable
from kvcheck.report.contents import Report
from kvcheck.report.text import describe_entry, describe_known, describe_quirks, describe_scope, worst_error
from kvcheck.search.results import Result

_LOG_EVERY = 5.0
_COLOURS = {"passed": "green", "failed": "bold red", "inconclusive": "bold yellow", "skipped": "yellow"}


@contextmanager
def progress(console: Console, results: Sequence[Result], n_cases: int | None) -> Iterator[Callable[[Result], None]]:
    """Bars on a terminal. In a log, a line every few seconds."""
    columns = (TextColumn("{task.description:<14}", markup=False), BarColumn(16), TextColumn("{task.fields[counts]}"))
    with Progress(*columns, TimeElapsedColumn(), console=console) as bars:
        tasks = {result.arch: bars.add_task(result.arch, total=n_cases, counts="") for result in results}
        next_line = time.monotonic() + _LOG_EVERY

        def update(result: Result) -> None:
            nonlocal next_line
            bars.update(tasks[result.arch], completed=result.n_cases, counts=_counts([result]))
            if not console.is_terminal and time.monotonic() > next_line:
                console.out(f"{', '.join(tasks)}: {_counts(results)}")
                next_line = time.monotonic() + _LOG_EVERY

        yield update


def _counts(results: Sequence[Result]) -> str:
    n_cases, n_ops = sum(r.n_cases for r in results), sum(r.tally.n_ops for r in results)
    return f"{n_cases} cases, {n_ops:,} operations, {sum(len(r.findings) for r in results)} found"


def print_report(console: Console, report: Report) -> None:
    results = report.results
    for entry in report.entries:
        console.out(printable(f"\n{describe_entry(entry)}"))

    columns = (Column(state.replace(" ", "\n"), justify="right", no_wrap=True) for state in report.states)
    reached = Table(Column("states\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for result in results:
        reached.add_row(Text(result.arch), *(str(result.reached.get(state, "-")) for state in report.states))
    console.print(reached)
    if any(any(result.tally.extremes) for result in results):
        columns = (Column(name, justify="right", no_wrap=True) for name in Extremes._fields)
        most = Table(Column("most\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for result in results:
            most.add_row(Text(result.arch), *(f"{value:,}" for value in result.tally.extremes))
        console.print(most)
    for line in (*describe_known(report), *describe_scope(report)):
        console.out(printable(line))

    table = Table(
        "architecture", "memory", "operations checked", "worst error / tolerance", "verdict", box=box.SIMPLE_HEAD
    )
    table.columns[2].justify = table.columns[3].justify = "right"
    for result in results:
        verdict = Text(result.verdict, _COLOURS[result.verdict])
        table.add_row(Text(result.arch), result.memory, f"{result.tally.n_ops:,}", worst_error(result), verdict)
    console.print(table)
    for line in describe_quirks(report):
        console.out(printable(line))
