"""The progress display, and a report as the terminal shows it."""

import functools
import operator
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from kvcheck.cases.outcome import Extremes
from kvcheck.errors import printable
from kvcheck.report.brief import WIDTH, describe_briefly
from kvcheck.report.columns import aligned
from kvcheck.report.contents import Report
from kvcheck.report.devices import describe_run
from kvcheck.report.scope import describe_known, describe_quirks
from kvcheck.report.text import describe_comparison, describe_fault, describe_verdict, table_of
from kvcheck.search.results import Result

_LOG_EVERY = 30
_COLOURS = {"passed": "green", "failed": "bold red", "inconclusive": "bold yellow", "skipped": "yellow"}


@contextmanager
def progress(console: Console, results: Sequence[Result]) -> Iterator[Callable[[Result], None]]:
    """A line that changes, on a terminal. In a log, one every half minute, on stderr."""
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task, next_line = display.add_task("", total=None), time.monotonic() + _LOG_EVERY

        def update(latest: Result) -> None:
            nonlocal next_line
            n_short = sum(result.short.n_alone + result.short.n_pairs for result in results)
            n_drawn, n_found = sum(each.n_drawn for each in results), sum(len(each.findings) for each in results)
            line = printable(f"{n_short:,} short cases, {n_drawn:,} drawn, {n_found} found; at {latest.name}")
            display.update(task, description=line)
            if not console.is_terminal and time.monotonic() > next_line:
                with suppress(OSError):  # the run goes on without its reader
                    print(line, file=sys.stderr, flush=True)
                next_line = time.monotonic() + _LOG_EVERY

        yield update


def print_report(console: Console, report: Report, *, verbose: bool) -> None:
    """The verdict comes last."""
    _print_findings(console, report)
    if verbose:
        console.print(_states(report))
        console.print(_extremes(report))
        _print_details(console, report)
    else:
        _print(console, describe_briefly(report))
    _print_verdict(console, report)


def print_replays(console: Console, report: Report) -> None:
    _print_findings(console, report)
    _print_details(console, report)
    _print_verdict(console, report)


def _print(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.out(printable(line))


def _print_findings(console: Console, report: Report) -> None:
    _print(console, (f"{number}. {describe_fault(fault, report)}\n" for number, fault in enumerate(report.faults, 1)))


def _print_details(console: Console, report: Report) -> None:
    _print(console, (*describe_comparison(report), *describe_known(report), *describe_quirks(report)))
    _print(console, (*describe_run(report), ""))
    rows = table_of(report)
    for row, line in zip(rows, aligned(rows).splitlines(), strict=True):
        text = Text(printable(f"  {line}"), style="bold" if row is rows[0] else "")
        for verdict, colour in _COLOURS.items():
            text.highlight_regex(f"(?<=  ){verdict}(?=  |$)", colour)
        console.print(text, soft_wrap=True)
    console.out("")


def _print_verdict(console: Console, report: Report) -> None:
    line = textwrap.shorten(printable(describe_verdict(report)), WIDTH)
    console.print(Text(line, style=_COLOURS.get(line.partition(":")[0], "")), soft_wrap=True)


def _states(report: Report) -> Table:
    rows = {result.name: result.reached for result in report.searched}
    if report.is_wide:
        rows = {"in all": {state: sum(each.get(state, 0) for each in rows.values()) for state in report.states}}
    columns = (Column(state.replace(" ", "\n"), justify="right", no_wrap=True) for state in report.states)
    table = Table(Column("states\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for name, reached in rows.items():
        table.add_row(Text(name), *(str(reached.get(state, "-")) for state in report.states))
    return table


def _extremes(report: Report) -> Table:
    rows = {result.name: result.tally.extremes for result in report.searched}
    if report.is_wide:
        rows = {"in all": functools.reduce(operator.or_, rows.values())}
    columns = (Column(name, justify="right", no_wrap=True) for name in Extremes._fields)
    table = Table(Column("most\nreached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for name, extremes in rows.items():
        table.add_row(Text(name), *(f"{value:,}" for value in extremes))
    return table
