"""`kvcheck merge`."""

from pathlib import Path
from typing import Any

from kvcheck.commands.outputs import Outputs, exit_status
from kvcheck.errors import UsageError
from kvcheck.report.merging import merged
from kvcheck.report.reading import read_report
from kvcheck.report.terminal import print_report


def main(*, paths: list[Path], verbose: bool, **reports: Any) -> int:
    outputs = Outputs(**reports)
    outputs.require_apart_from(*paths)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("a report is named twice")
    report = merged({str(path): read_report(path) for path in paths})
    troubles = outputs.write(report)
    print_report(outputs.console(), report, verbose=verbose)
    return exit_status(report, troubles)
