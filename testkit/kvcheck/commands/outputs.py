"""How `run`, `replay` and `merge` end: the report files, and the exit status."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from kvcheck.cases.text_files import write_text
from kvcheck.commands import BAD_USE, FINDINGS, INTERRUPTED, PASSED, complain
from kvcheck.errors import UsageError
from kvcheck.report.contents import Report
from kvcheck.report.html import as_html
from kvcheck.report.json_report import as_json
from kvcheck.report.junit import as_junit
from kvcheck.report.markdown import as_markdown
from kvcheck.report.scope import describe_doubt
from kvcheck.search.results import Verdict

_RENDERERS = {"json": as_json, "junit": as_junit, "html": as_html, "summary": as_markdown}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has had enough. The run goes on in silence, for its files and its exit status."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


@dataclass(frozen=True)
class Outputs:
    """Its paths are checked before the run, so that a slip of the hand does not lose the results."""

    json: Path | None
    junit: Path | None
    html: Path | None
    summary: Path | None
    out: Path | None = None
    write_known: Path | None = None

    def __post_init__(self) -> None:
        flags: dict[Path, str] = {}
        for name, path in vars(self).items():
            if path is not None:
                _require_writable(path, flag := f"--{name.replace('_', '-')}", folder=name == "out")
                if (other := flags.setdefault(path.resolve(), flag)) != flag and not path.is_char_device():
                    raise UsageError(f"{other} and {flag} are both {path}")

    @property
    def earlier_known(self) -> Path | None:
        return self.write_known if self.write_known and self.write_known.is_file() else None

    def require_apart_from(self, *inputs: Path | None) -> None:
        for path, _ in self._reports():
            if path.is_file() and any(each and each.exists() and path.samefile(each) for each in inputs):
                raise UsageError(f"a report would replace {path}, which this command reads")

    def console(self) -> Console:
        """On stderr, if a report goes to stdout."""
        stats = [path.stat() for path, _ in self._reports() if path.exists()]
        return _Console(highlight=False, stderr=any(os.path.samestat(stat, os.fstat(1)) for stat in stats))

    def write(
        self,
        report: Report,
        write_known: Callable[[Path], None] | None = None,
        *,
        files_only: bool = False,
    ) -> list[str]:
        """Returns the failures, none of which costs another file. `files_only` spares streams a second report."""

        def write(render: Callable[[Report], str], path: Path) -> None:
            write_text(path, render(report))

        reports = self._reports()
        writers: list[tuple[Path, Callable[[Path], None]]] = [(p, functools.partial(write, r)) for p, r in reports]
        if self.write_known and write_known:
            writers.append((self.write_known, write_known))
        errors = []
        for path, writer in writers:
            try:
                if not (files_only and _is_stream(path)):
                    writer(path)
            except (OSError, UsageError) as error:
                errors.append(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}")
        return errors

    def _reports(self) -> list[tuple[Path, Callable[[Report], str]]]:
        return [(path, render) for name, render in _RENDERERS.items() if (path := getattr(self, name))]


def exit_status(report: Report, troubles: Sequence[object]) -> int:
    """A finding outranks every trouble. It prints them, and any reason why there is no verdict."""
    failed = report.verdict is Verdict.FAILED
    if not failed and not report.interrupted and not troubles:
        doubtful = [result for result in report.results if result.verdict is Verdict.INCONCLUSIVE]
        troubles = [f"inconclusive on {result.name}: {describe_doubt(result)}" for result in doubtful]
        if report.verdict is Verdict.SKIPPED:
            troubles = [f"nothing was checked: {describe_doubt(report.results[0])}"]
    for trouble in troubles:
        complain(trouble)
    return FINDINGS if failed else INTERRUPTED if report.interrupted else BAD_USE if troubles else PASSED


def _is_stream(path: Path) -> bool:
    return path.as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())


def _require_writable(path: Path, flag: str, *, folder: bool) -> None:
    try:
        existing = next(place for place in (path, *path.absolute().parents) if place.exists())
        if existing.is_dir() != (folder or existing is not path):
            raise OSError(f"{existing} is a {'folder' if existing.is_dir() else 'file'}")
        if existing.is_dir() or (existing.is_file() and path.parts[1:2] != ("dev",)):  # a draft goes beside it
            tempfile.TemporaryFile(dir=existing if existing.is_dir() else existing.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror or error}") from None
