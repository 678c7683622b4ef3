"""All that is reported about one run, whatever the medium."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvcheck.cases.files import format_case, save_case
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.search.results import Result, grouped
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Reproducing, Target, version_of
from kvengine import EngineError


@dataclass(frozen=True)
class Entry:
    """The findings of one pattern."""

    finding: Finding
    """The first."""
    archs: tuple[str, ...]
    replay: str
    standalone: str | None = None
    """A command that shows the fault without kvcheck, or why there is none."""


@dataclass(frozen=True)
class Report:
    target: str
    version: str
    seed: int | None
    results: Sequence[Result]
    entries: Sequence[Entry]
    strict: bool = False
    interrupted: bool = False

    @property
    def known(self) -> dict[Known, int]:
        """The known findings that apply, with how many cases ran into each."""
        entries = dict.fromkeys(entry for result in self.results for entry in result.known)
        return {entry: sum(result.known[entry] for result in self.results) for entry in entries}

    @property
    def gone(self) -> list[Known]:
        return list(dict.fromkeys(entry for result in self.results for entry in result.gone))

    @property
    def states(self) -> list[str]:
        """Those that any of the architectures can reach."""
        widest_first = sorted((result.reached for result in self.results), key=len, reverse=True)
        return list(dict.fromkeys(state for reached in widest_first for state in reached))

    @property
    def quirks(self) -> list[str]:
        return list(dict.fromkeys(text for result in self.results for text in result.quirks))


def compile_report(
    results: Sequence[Result],
    target: Target,
    choice: TargetChoice,
    out: Path,
    *,
    seed: int | None,
    strict: bool,
    interrupted: bool,
) -> Report:
    """Writes a folder under `out` for each finding."""
    entries = []
    for group in grouped(results):
        filed = [_file(finding, target, choice, out) for finding in group]
        entries.append(Entry(group[0], tuple(f.case.arch for f in group), filed[0].replay, filed[0].standalone))
    return Report(target.name, version_of(target), seed, results, entries, strict, interrupted)


def _file(finding: Finding, target: Target, choice: TargetChoice, out: Path) -> Entry:
    """The folder is named after the case's content, so a later run overwrites no other finding."""
    digest = hashlib.sha256(f"{target.name}{format_case(finding.case)}".encode()).hexdigest()[:6]
    words = (finding.case.arch, *list(dict.fromkeys(finding.pattern.ops))[:4], finding.failure.kind, digest)
    folder = out / re.sub(r"\W+", "-", " ".join(words))
    save_case(finding.case, folder / "case.json")
    if finding.failure.details:
        (folder / "stderr.txt").write_text(finding.failure.details + "\n", encoding="utf-8")
    standalone = None
    try:
        if isinstance(target, Reproducing):
            standalone = f"cd {shlex.quote(str(folder))} && {target.reproducer(finding.case, finding.outcome, folder)}"
        elif "path" not in finding.case.model:
            finding.case.build_model().save(folder / "model.gguf")
    except (UsageError, EngineError) as error:
        standalone = f"none: {error}"
    return Entry(finding, (finding.case.arch,), _replay_command(folder / "case.json", choice), standalone)


def _replay_command(path: Path, choice: TargetChoice) -> str:
    flags = {"--target": choice.name, "--backend": choice.backend, "--lib": choice.lib, "--url": choice.url}
    given = [
        word for flag, value in flags.items() if value not in (None, "engine", "cpu") for word in (flag, str(value))
    ]
    return shlex.join(["kvcheck", "replay", str(path), *given])
