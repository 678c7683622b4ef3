"""The report of a run that is under way, kept in a file from which `--resume` goes on."""

import contextlib
import hashlib
import time
from pathlib import Path

from kvcheck.commands import complain
from kvcheck.commands.outputs import Outputs
from kvcheck.errors import UsageError
from kvcheck.report.contents import Report
from kvcheck.report.reading import read_report

_SAVE_EVERY = 2.0
_MOST_SHARE = 0.03
"""Of the run's time, for saving."""


class Progress:
    def __init__(self, outputs: Outputs, out: Path, identity: object) -> None:
        """`identity` has whatever decides which cases are drawn and how they are judged."""
        self._outputs, self._had_folder = outputs, out.exists()
        self._path = out / f"progress-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]}.json"
        self._due = time.monotonic() + _SAVE_EVERY

    def earlier(self) -> Report | None:
        if self._path.exists():
            return read_report(self._path)
        if others := sorted(self._path.parent.glob("progress-*.json")):
            raise UsageError(
                f"{others[0]} is of another run. To resume, only --examples, --time, --jobs, --timeout and the "
                "reports may change, and the engine's version may not. To start afresh, leave out --resume"
            )
        complain(f"note: {self._path.parent} has no run to resume, so this one starts from the beginning")
        return None

    def tick(self, report: Report) -> None:
        """Now and then, save it and the reports that were asked for. Only the last write's errors matter."""
        if (start := time.monotonic()) >= self._due:
            self._outputs.write(report, progress=self._path, files_only=True)
            self._due = time.monotonic() + max(_SAVE_EVERY, (time.monotonic() - start) / _MOST_SHARE)

    def end(self, *, keep: bool) -> Path | None:
        """Where the last report goes, if it is kept."""
        if keep:
            return self._path
        with contextlib.suppress(OSError):
            self._path.unlink()
            if not self._had_folder:
                self._path.parent.rmdir()
        return None
