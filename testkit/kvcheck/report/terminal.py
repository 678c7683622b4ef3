"""The progress display and the tables of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from kvcheck.fuzz.coverage import STATES
from kvcheck.fuzz.search import Result
from kvcheck.report.run import Report
from kvcheck.report.text import describe_entry, describe_known, describe_notes, worst_error

_COLOURS = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


@contextmanager
def progress(console: Console, arch: str, n_cases: int | None) -> Iterator[Callable[[Result], None]]:
    """A bar on a terminal, and a line at the end of each architecture in a log."""
    columns = (TextColumn("{task.description:<16}", markup=False), BarColumn(20), TextColumn("{task.fields[counts]}"))
    with Progress(*columns, TimeElapsedColumn(), console=console) as bar:
        task = bar.add_task(arch, total=n_cases, counts="")

        def update(result: Result) -> None:
            counts = f"{result.n_cases} cases, {result.tally.n_ops:,} operations, {len(result.findings)} found"
            bar.update(task, completed=result.n_cases, counts=counts)

        yield update


def print_report(console: Console, report: Report) -> None:
    results = report.results
    for entry in report.entries:
        console.out(f"\n{describe_entry(entry)}")

    columns = (Column(state, justify="right") for state in STATES)
    reached = Table(Column("cases that reached", no_wrap=True), *columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for result in results:
        reached.add_row(Text(result.arch), *(str(result.reached.get(state, "-")) for state in STATES))
    console.print(reached)
    for line in (*describe_known(report), *describe_notes(report)):
        console.out(line)

    table = Table(
        "architecture", "memory", "operations checked", "worst error / tolerance", "verdict", box=box.SIMPLE_HEAD
    )
    table.columns[2].justify = table.columns[3].justify = "right"
    for result in results:
        verdict = Text(result.verdict, _COLOURS[result.verdict])
        table.add_row(Text(result.arch), result.memory, f"{result.tally.n_ops:,}", worst_error(result.tally), verdict)
    console.print(table)
