"""A folder for each finding, written as soon as it is found."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvcheck.cases.files import format_case, save_case
from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.findings.confirmation import doubt_about
from kvcheck.findings.finding import Finding
from kvcheck.report.contents import Entry
from kvcheck.search.results import Result, grouped
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Reproducing
from kvcheck.workers.pool import Pool
from kvengine import EngineError


class Filer:
    def __init__(self, pool: Pool, choice: TargetChoice, out: Path) -> None:
        self.errors: list[str] = []
        """The writes that failed. None of them stops the run."""
        self._pool, self._choice, self._out = pool, choice, out
        self._filed: dict[str, Entry] = {}

    def file(self, result: Result, *, with_programs: bool = True) -> None:
        """Those of its findings that are new."""
        for finding in result.findings:
            if (text := format_case(finding.case)) not in self._filed:
                folder = self._folder(finding, text)
                entry = self._filed[text] = Entry(finding, (), self._replay_command(folder / "case.json"))
                try:
                    save_case(finding.case, folder / "case.json")
                    if finding.failure.details:
                        (folder / "stderr.txt").write_text(finding.failure.details + "\n", encoding="utf-8")
                    self._filed[text] = self._with_program(entry, folder) if with_programs else entry
                except OSError as error:
                    self.errors.append(f"{folder} cannot be written: {error.strerror or error}. Its case is:\n{text}")

    def entries(self, results: Sequence[Result]) -> list[Entry]:
        """What is not filed by now gets no program, as the run is being cut short."""
        for result in results:
            self.file(result, with_programs=False)
        return [
            replace(self._filed[format_case(group[0].case)], finding=group[0], archs=tuple(f.case.arch for f in group))
            for group in grouped(results)
        ]

    def _folder(self, finding: Finding, text: str) -> Path:
        """Named after the case's content, so that a later run overwrites no other finding."""
        digest = hashlib.sha256(f"{self._pool.target.name}{text}".encode(errors="replace")).hexdigest()[:6]
        words = (finding.case.arch, *list(dict.fromkeys(finding.pattern.ops))[:4], finding.failure.kind, digest)
        return self._out / re.sub(r"\W+", "-", " ".join(words))

    def _with_program(self, entry: Entry, folder: Path) -> Entry:
        finding = entry.finding
        try:
            with as_usage_errors():
                if not isinstance(self._pool.target, Reproducing):
                    if "path" not in finding.case.model:
                        finding.case.build_model().save(folder / "model.gguf")
                    return entry
                command = self._pool.write_reproducer(finding.case, finding.outcome, folder)
        except (UsageError, EngineError) as error:
            return replace(entry, standalone=f"none: {error}".splitlines()[0])
        doubt = doubt_about(command, folder, finding.failure, self._pool.timeout)
        standalone = f"cd {shlex.quote(str(folder))} && {command}"
        return replace(entry, standalone=standalone, confirmed=doubt is None, doubt=doubt or "")

    def _replay_command(self, path: Path) -> str:
        choice = self._choice
        flags = {"--target": choice.name, "--backend": choice.backend, "--lib": choice.lib, "--url": choice.url}
        given = [
            word for flag, value in flags.items() if value not in (None, "engine", "cpu") for word in (flag, str(value))
        ]
        return shlex.join(["kvcheck", "replay", str(path), *given])
