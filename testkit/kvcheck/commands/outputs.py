"""The report files of `run` and `replay`."""

from dataclasses import dataclass
from pathlib import Path

from kvcheck.errors import UsageError
from kvcheck.report.contents import Report
from kvcheck.report.html import as_html
from kvcheck.report.json_report import as_json
from kvcheck.report.junit import as_junit
from kvengine.ext import staged


def require_writable(path: Path | None, flag: str, *, folder: bool = False) -> None:
    """Before the run, so that a slip of the hand does not lose its results."""
    if path is None:
        return
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    if existing.is_dir() != (folder or existing is not path):
        raise UsageError(
            f"{flag} {path} cannot be written: {existing} is a {'folder' if existing.is_dir() else 'file'}"
        )


@dataclass(frozen=True)
class ReportFiles:
    json: Path | None
    junit: Path | None
    html: Path | None

    def __post_init__(self) -> None:
        for name, path in vars(self).items():
            require_writable(path, f"--{name}")

    def write(self, report: Report) -> None:
        for path, render in ((self.json, as_json), (self.junit, as_junit), (self.html, as_html)):
            if path is not None:
                with staged(path) as draft:
                    draft.write_text(render(report), encoding="utf-8")
