"""How `run` and `replay` end: the report files, and the exit status."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from kvcheck.commands import BAD_USE, FINDINGS, INTERRUPTED, PASSED, complain
from kvcheck.errors import UsageError
from kvcheck.report.contents import Report
from kvcheck.report.html import as_html
from kvcheck.report.json_report import as_json
from kvcheck.report.junit import as_junit
from kvcheck.report.text import describe_doubt
from kvcheck.search.results import Conclusion
from kvengine.ext import staged


@dataclass(frozen=True)
class Outputs:
    """Its paths are checked before the run, so that a slip of the hand does not lose the results."""

    out: Path
    json: Path | None
    junit: Path | None
    html: Path | None
    write_known: Path | None = None

    def __post_init__(self) -> None:
        flags: dict[Path, str] = {}
        for name, path in vars(self).items():
            if path is not None:
                _require_writable(path, flag := f"--{name.replace('_', '-')}", folder=name == "out")
                if (other := flags.setdefault(path.resolve(), flag)) != flag and not path.is_char_device():
                    raise UsageError(f"{other} and {flag} are both {path}")

    def require_apart_from(self, *inputs: Path | None) -> None:
        for path in filter(None, (self.json, self.junit, self.html)):
            if path.is_file() and any(each and each.exists() and path.samefile(each) for each in inputs):
                raise UsageError(f"a report would replace {path}, which this command reads")

    def console(self) -> Console:
        """On stderr, if a report goes to stdout."""
        reports = [path for path in (self.json, self.junit, self.html) if path and path.exists()]
        return Console(highlight=False, stderr=any(os.path.samestat(path.stat(), os.fstat(1)) for path in reports))

    def write(self, report: Report, write_known: Callable[[Path], None] = lambda path: None) -> list[str]:
        """Returns the failures. None of them costs another file."""

        def rendering(render: Callable[[Report], str]) -> Callable[[Path], None]:
            def write(path: Path) -> None:
                with staged(path) as draft:
                    draft.write_text(render(report), encoding="utf-8")

            return write

        errors = []
        writers = (*map(rendering, (as_json, as_junit, as_html)), write_known)
        for path, write in zip((self.json, self.junit, self.html, self.write_known), writers, strict=True):
            try:
                if path is not None:
                    write(path)
            except (OSError, UsageError) as error:
                errors.append(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}")
        return errors


def exit_status(report: Report, troubles: Sequence[object]) -> int:
    """A finding outranks every trouble. It prints them, and any reason why there is no verdict."""
    verdicts = {result.verdict for result in report.results}
    if not report.entries and not report.interrupted and not troubles:
        doubtful = [result for result in report.results if result.verdict is Conclusion.INCONCLUSIVE]
        troubles = [f"inconclusive on {result.arch}: {describe_doubt(result)}" for result in doubtful]
        if verdicts == {Conclusion.SKIPPED}:
            troubles = [f"nothing was checked: {describe_doubt(report.results[0])}"]
    for trouble in troubles:
        complain(trouble)
    return FINDINGS if report.entries else INTERRUPTED if report.interrupted else BAD_USE if troubles else PASSED


def _require_writable(path: Path, flag: str, *, folder: bool) -> None:
    try:
        existing = next(place for place in (path, *path.absolute().parents) if place.exists())
        if existing.is_dir() != (folder or existing is not path):
            raise OSError(f"{existing} is a {'folder' if existing.is_dir() else 'file'}")
        if existing.is_dir() or (existing.is_file() and path.parts[1:2] != ("dev",)):  # a draft goes beside it
            tempfile.TemporaryFile(dir=existing if existing.is_dir() else existing.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror or error}") from None
