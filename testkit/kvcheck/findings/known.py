"""Known-findings files: TOML that lists accepted findings, so that CI is red only on new ones."""

import functools
import math
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import tomlkit

from kvcheck.cases.case import Case
from kvcheck.cases.fields import Flag, Table, Text, read_fields, read_table
from kvcheck.cases.files import format_case, parse_unbuilt, require_format
from kvcheck.cases.operation import KINDS, Batching
from kvcheck.cases.outcome import KINDS_OF_FAILURE, Cause
from kvcheck.cases.text_files import read_text, write_text
from kvcheck.errors import UsageError, printable
from kvcheck.findings.finding import Finding
from kvcheck.findings.matchable import require_matchable
from kvcheck.findings.patterns import Pattern, lowered
from kvcheck.models.names import same_architecture, spellings
from kvcheck.protocols.declarations import declared, version_of
from kvcheck.protocols.memory import Target
from kvengine.ext import unknown

FORMAT = 1
T = TypeVar("T", bound=str)

_Words = Annotated[str | int | list[str | int] | None, "text in quotes, or a list of such"]


@dataclass(frozen=True)
class _File:
    format: Any = FORMAT
    finding: Annotated[list[Any], "entries that each start with [[finding]], in double brackets"] = field(
        default_factory=list
    )


@dataclass(frozen=True, kw_only=True)
class PatternFields:
    """How a known finding, or a fault of the catalogue, is told from others."""

    arch: _Words = "*"
    kind: _Words
    ops: _Words = None
    when: Table = field(default_factory=dict)
    batching: Text = ""
    message: Text = ""
    reached: _Words = None
    explanation: _Words = None
    rate: Annotated[float, msgspec.Meta(gt=0, le=1), "a share of the cases, above 0 and up to 1"] = 1.0
    flaky: Flag = False
    case: Text = ""

    def pattern(self) -> Pattern:
        labels = [label for kind in KINDS.values() for label in kind.labels()]
        return Pattern(
            frozenset(_among(KINDS_OF_FAILURE.values(), "kind", self.kind)),
            tuple("|".join(_among(labels, "operation", op.split("|"))) for op in _words(self.ops)),
            {name: lowered(value) for name, value in read_table(self.when, '"when"').items()},
            next(iter(_among(Batching, "batching", self.batching)), None),
            printable(self.message),
            frozenset(_words(self.reached)),
            frozenset(_among(Cause, "explanation", self.explanation)),
            self.flaky,
        )

    @property
    def archs(self) -> tuple[str, ...]:
        return _words(self.arch)


@dataclass(frozen=True, kw_only=True)
class _Fields(PatternFields):
    target: Text
    arch: _Words = field()  # here it is required
    reason: Text
    version: _Words = None
    backend: _Words = None


@dataclass(frozen=True)
class Known:
    """Its number and reason tell it from others, so that a report's counts can be read back."""

    number: int
    reason: str
    _: KW_ONLY
    target: str = field(default="", compare=False)
    versions: tuple[str, ...] = field(default=(), compare=False)
    archs: tuple[str, ...] = field(default=(), compare=False)
    """These and the versions may have `*` in them."""
    backends: tuple[str, ...] = field(default=(), compare=False)
    """Empty for all."""
    pattern: Pattern = field(default=Pattern(frozenset()), compare=False)
    case: Case | None = field(default=None, compare=False)
    """A case that shows it. While that passes, the entry excuses nothing."""
    rate: float = field(default=1.0, compare=False)
    """The largest share of an architecture's drawn cases that run into it."""

    def is_too_common(self, n_met: int, n_cases: int) -> bool:
        """Beyond what chance explains, at three standard deviations."""
        expected = self.rate * n_cases
        return n_met > expected + 3 * math.sqrt(expected) + 1

    def is_for(self, target: Target) -> bool:
        is_its = self.target == target.name.strip().lower() and _is_among(version_of(target), self.versions)
        return is_its and runs_on(target, self.backends)


def runs_on(target: object, backends: Sequence[str]) -> bool:
    """Whether it runs on one of them, or there are none. A backend's name stands for all its devices."""
    return not backends or str(declared(target).backend).lower().startswith(tuple(backends))


@functools.lru_cache(maxsize=4096)
def covers(archs: tuple[str, ...], arch: str) -> bool:
    """Whether one of these names or patterns stands for the architecture."""
    by_pattern = any(_is_among(name, archs) for name in spellings(arch))
    return by_pattern or any(same_architecture(name, arch) for name in archs)


def _is_among(word: str, patterns: Iterable[str]) -> bool:
    return any(word.strip().lower() == pattern or fnmatchcase(word.lower(), pattern) for pattern in patterns)


def load_known(path: str | os.PathLike[str], target: Target | None = None) -> list[Known]:
    """With the `target`, the architectures of its own build are known too."""
    text, place = read_text(path), str(path)
    try:
        require_format(data := tomllib.loads(text), FORMAT)
        known = []
        for number, entry in enumerate(read_fields(_File, data, "the file").finding, 1):
            place = f"{path}: finding {number}"
            known.append(_known(number, read_fields(_Fields, entry, "it"), Path(path).parent, target))
    except (tomllib.TOMLDecodeError, RecursionError, UsageError) as error:
        raise UsageError(f"{place}: {error}") from None
    return known


def append_known(path: Path, target: Target, groups: Sequence[Sequence[Finding]], n_cases: Mapping[str, int]) -> None:
    """Add an entry for each group of findings with one pattern. What the file says already stays as it is.

    `n_cases` has the number that were drawn with the usual settings, by architecture.
    """
    text = read_text(path).rstrip() if path.exists() else f"format = {FORMAT}"
    for group in groups:
        first, pattern = group[0], functools.reduce(Pattern.widened, (finding.pattern for finding in group))
        (when := tomlkit.inline_table()).update(pattern.when)
        rate = max(2 * (finding.n_cases + 3) / (n_cases.get(finding.row) or 1) for finding in group)
        case = "\n" + format_case(first.case).replace("'", "\\u0027")
        entry = {
            "target": target.name,
            "version": version_of(target),
            "backend": first.only_on and first.only_on.backend,
            "arch": list(dict.fromkeys(finding.case.arch for finding in group)),
            "kind": sorted(map(str, pattern.kinds)),
            "ops": list(pattern.ops),
            "when": when,
            "batching": pattern.batching and str(pattern.batching),
            "message": pattern.message,
            "reached": sorted(map(str, pattern.reached)),
            "explanation": sorted(map(str, pattern.causes)),
            "rate": rate < 1 and math.ceil(100 * rate) / 100,
            "flaky": pattern.flaky,
            "reason": _reason(first),
            "case": not first.flaky and tomlkit.string(case, literal=True, multiline=True),
        }
        text += "\n\n[[finding]]\n" + tomlkit.dumps({key: value for key, value in entry.items() if value}).rstrip()
    write_text(path, text + "\n")


def _reason(finding: Finding) -> str:
    if finding.catalogued:
        return f"{finding.catalogued.title}."
    return f"Not yet explained: {finding.failure.message.splitlines()[0]}"


def _known(number: int, entry: _Fields, folder: Path, target: Target | None) -> Known:
    for key in ("target", "arch", "kind", "reason"):
        if not _words(getattr(entry, key)):
            raise UsageError(f'it needs "{key}"')
    pattern, text = entry.pattern(), entry.case.strip()
    case = parse_unbuilt(text if text.startswith("{") else read_text(folder / text)) if text else None
    name, versions, archs = _words(entry.target)[0], _words(entry.version) or ("*",), entry.archs
    is_running = target is not None and name == target.name.lower()
    other_version = target is not None and is_running and not _is_among(version_of(target), versions)
    require_matchable(name, () if other_version else archs, pattern, case, target if is_running else None)
    return Known(
        number,
        entry.reason.strip(),
        target=name,
        versions=versions,
        archs=archs,
        backends=_words(entry.backend),
        pattern=pattern,
        case=case,
        rate=entry.rate,
    )


def _among(choices: Iterable[T], what: str, value: Any) -> list[T]:
    by_word = {str(choice): choice for choice in choices}
    for word in set(_words(value)) - by_word.keys():
        raise UsageError(unknown(what, word, by_word))
    return [by_word[word] for word in _words(value)]


def _words(value: Any) -> tuple[str, ...]:
    """A value that may be one word or a list of them."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return tuple(word for item in items if (word := str(item).strip().lower()))
