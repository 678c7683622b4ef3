"""The catalogue: the faults that have been found in an engine, one TOML file each, in its target's folder."""

import functools
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from kvcheck.cases.case import Case
from kvcheck.cases.fields import Text, read_fields
from kvcheck.cases.files import parse_unbuilt
from kvcheck.cases.outcome import Outcome
from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Citation
from kvcheck.findings.known import PatternFields, covers
from kvcheck.findings.patterns import Pattern, are_silent
from kvcheck.protocols.declarations import declared

_Versions = Annotated[list[str], "a list of versions, each in quotes"]


@dataclass(frozen=True, kw_only=True)
class _File:
    title: Text
    cause: Text
    versions: _Versions
    case: Text
    pattern: Annotated[list[Any], "entries that each start with [[pattern]], in double brackets"]
    backend: Annotated[list[str], "a list of backends, each in quotes"] = field(default_factory=list)
    shown_by: Annotated[list[str], "a list of targets, each in quotes"] = field(default_factory=list)
    affects: Text = ""
    steps: Text = ""
    effect: Text = ""


@dataclass(frozen=True, kw_only=True)
class _Pattern(PatternFields):
    versions: _Versions = field(default_factory=list)
    target: Text = ""


@dataclass(frozen=True, eq=False)
class CataloguedFault:
    citation: Citation
    case: Case
    patterns: Sequence[tuple[tuple[str, ...], Pattern]]
    """The ways in which it shows, in any version, each after the architectures that it is for."""
    backends: Sequence[str] = ()
    """Those on which it shows, unless that is all."""
    shown_by: Sequence[str] = ()
    """Where targets share a catalogue: those that show it."""

    def explains(self, case: Case, outcome: Outcome, run: Callable[[Case], Outcome]) -> Pattern | None:
        """The pattern that a failure fits, if the failure also goes away without what that pattern needs."""
        for archs, pattern in self.patterns:
            if covers(archs, case.arch) and pattern.fits(case, outcome):
                avoided = pattern.avoided(case)
                left = None if avoided.ops == case.ops else run(avoided).failure
                if left is None or (left.kind not in pattern.kinds and not are_silent({left.kind, *pattern.kinds})):
                    return pattern
        return None


def catalogue_of(target: object) -> Sequence[CataloguedFault]:
    folder = declared(target).catalogue
    faults = () if folder is None else _read_folder(Path(folder))
    return [each for each in faults if not each.shown_by or getattr(target, "name", None) in each.shown_by]


@functools.cache
def _read_folder(folder: Path) -> list[CataloguedFault]:
    if not folder.is_dir():
        raise UsageError(f"the target's catalogue, {folder}, is not a folder")
    return [_read_fault(path) for path in sorted(folder.rglob("*.toml"), key=lambda path: path.stem)]


def _read_fault(path: Path) -> CataloguedFault:
    text = read_text(path)
    try:
        file = read_fields(_File, tomllib.loads(text), "the fault")
        fields = [read_fields(_Pattern, each, "a pattern") for each in file.pattern]
        patterns = [(each.archs, each.pattern()) for each in fields]
        citation = Citation(path.stem, file.title, file.cause)
        return CataloguedFault(citation, parse_unbuilt(file.case), patterns, file.backend, file.shown_by)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
