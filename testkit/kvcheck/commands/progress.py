"""The report of a run that is under way, kept in a file from which `--resume` goes on."""

import contextlib
import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvcheck.cases.case import PATH_SETTINGS
from kvcheck.cases.text_files import read_text, write_text
from kvcheck.commands import complain
from kvcheck.commands.outputs import Outputs
from kvcheck.errors import UsageError
from kvcheck.generate.recipe import Recipe
from kvcheck.registry.choice import TargetChoice
from kvcheck.report.contents import Report
from kvcheck.report.json_report import as_json
from kvcheck.report.reading import read_report
from kvcheck.workers.pool import Pool
from kvcheck.workers.sources import Stamps, changed, named_files, stamped

_SAVE_EVERY = 2.0
_MOST_SHARE = 0.03
"""Of the run's time, for saving."""


def settings_of(recipe: Recipe, choice: TargetChoice, known: Path | None) -> dict[str, Any]:
    """Shards may run on several machines, so where things lie is left out."""
    fixed = {key: Path(value).name if key in PATH_SETTINGS else value for key, value in recipe.fixed.items()}
    arguments = {key: Path(str(value)).name for key, value in choice.arguments.items() if key not in ("lib", "url")}
    return {
        "set": dict(sorted(fixed.items())),
        "with": dict(sorted(arguments.items())),
        "length": recipe.length,
        "strict": recipe.strict,
        "self_replay": recipe.self_replay,
        "known": known and hashlib.sha256(read_text(known).encode(errors="replace")).hexdigest()[:12],
    }


class Progress:
    def __init__(
        self, outputs: Outputs, out: Path, identity: object, pools: Sequence[Pool], named: Sequence[Any]
    ) -> None:
        """`identity` has whatever decides which cases are drawn and how they are judged. `named` may hold paths."""
        self._pools, self._named = pools, named
        self._sources: Stamps = {}
        self._outputs, self._had_folder = outputs, out.exists()
        self._path = out / f"progress-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]}.json"
        self._due = time.monotonic() + _SAVE_EVERY

    def earlier(self) -> Report | None:
        if self._path.exists():
            report = read_report(self._path)
            if other := changed(report.sources):
                raise UsageError(f"{other[0]} has changed since the run to resume. To start afresh, leave out --resume")
            self._sources = dict(report.sources)
            return report
        if others := sorted(self._path.parent.glob("progress-*.json")):
            raise UsageError(
                f"{others[0]} is of another run. To resume, only --examples, --time, --jobs, --timeout and the "
                "reports may change, and the engine's version may not. To start afresh, leave out --resume"
            )
        complain(f"note: {self._path.parent} has no run to resume, so this one starts from the beginning")
        return None

    def tick(self, report: Report) -> None:
        """Now and then, save it and the reports that were asked for. Only the last write's errors matter."""
        if not self._sources:
            self.note_files()
        if (start := time.monotonic()) >= self._due:
            self._outputs.write(report, files_only=True)
            self.note_files()
            self._save(report)
            self._due = time.monotonic() + max(_SAVE_EVERY, (time.monotonic() - start) / _MOST_SHARE)

    def note_files(self) -> None:
        """A file keeps the stamp that it had when it was first seen."""
        with contextlib.suppress(UsageError):
            for pool in self._pools:
                self._sources |= stamped({*pool.files(), *named_files(pool.target, self._named)} - self._sources.keys())

    def _save(self, report: Report) -> list[str]:
        try:
            write_text(self._path, as_json(replace(report, sources=self._sources)))
        except OSError as error:
            return [f"{self._path} cannot be written: {error.strerror or error}"]
        return []

    def end(self, report: Report | None) -> list[str]:
        """Keep the last report, if there is one to keep. Returns the failures."""
        if report:
            return self._save(report)
        with contextlib.suppress(OSError):
            self._path.unlink()
            if not self._had_folder:
                self._path.parent.rmdir()
        return []
