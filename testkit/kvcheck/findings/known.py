"""Known-findings files: TOML that lists accepted findings, so that CI is red only on new ones."""

import dataclasses
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tomlkit

from kvcheck.cases.case import OPTION_NAMES, Case, ServerOptions
from kvcheck.cases.fields import Table, Text, read_fields, read_table
from kvcheck.cases.files import format_case, parse_unbuilt, require_format
from kvcheck.cases.operation import KINDS, Batching
from kvcheck.cases.outcome import Kind
from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding
from kvcheck.findings.patterns import Pattern
from kvcheck.models.catalogue import same_architecture
from kvcheck.targets.protocol import Target, version_of
from kvengine.ext import architectures, staged, unknown

FORMAT = 1
T = TypeVar("T", bound=str)

_Words = Annotated[str | int | list[str | int] | None, "text in quotes, or a list of such"]


@dataclass(frozen=True)
class _File:
    format: Any = FORMAT
    finding: Annotated[list[Any], "entries that each start with [[finding]], in double brackets"] = field(
        default_factory=list
    )


@dataclass(frozen=True)
class _Entry:
    target: Text
    arch: _Words
    kind: _Words
    reason: Text
    version: _Words = None
    ops: _Words = None
    when: Table = field(default_factory=dict)
    batching: Text = ""
    message: Text = ""
    case: Text = ""


@dataclass(frozen=True, eq=False)
class Known:
    target: str
    versions: tuple[str, ...]
    archs: tuple[str, ...]
    """These and the versions may have `*` in them."""
    pattern: Pattern
    reason: str
    case: Case | None = None
    """A case that shows it. While that passes, the entry excuses nothing."""

    def is_for(self, target: Target, arch: str) -> bool:
        return (
            self.target == target.name.lower()
            and any(fnmatchcase(version_of(target).lower(), version) for version in self.versions)
            and any(fnmatchcase(arch.lower(), name) or same_architecture(name, arch) for name in self.archs)
        )


def load_known(path: str | os.PathLike[str]) -> list[Known]:
    text, place = read_text(path), str(path)
    try:
        require_format(data := tomllib.loads(text), FORMAT)
        known = []
        for number, entry in enumerate(read_fields(_File, data, "the file").finding, 1):
            place = f"{path}: finding {number}"
            known.append(_known(read_fields(_Entry, entry, "it"), Path(path).parent))
    except (tomllib.TOMLDecodeError, RecursionError, UsageError) as error:
        raise UsageError(f"{place}: {error}") from None
    return known


def append_known(path: Path, target: Target, groups: Sequence[Sequence[Finding]]) -> None:
    """Add an entry for each group of findings with one pattern. What the file says already stays as it is."""
    text = read_text(path).rstrip() if path.exists() else f"format = {FORMAT}"
    for group in groups:
        first, pattern = group[0], group[0].pattern
        (when := tomlkit.inline_table()).update(pattern.when)
        entry = {
            "target": target.name,
            "version": version_of(target),
            "arch": [finding.case.arch for finding in group],
            "kind": sorted({kind.value for finding in group for kind in finding.pattern.kinds}),
            "ops": list(pattern.ops),
            "when": when,
            "batching": pattern.batching and pattern.batching.value,
            "message": pattern.message,
            "reason": f"Not yet explained: {first.failure.message.splitlines()[0]}",
            "case": tomlkit.string(
                "\n" + format_case(first.case).replace("'", "\\u0027"), literal=True, multiline=True
            ),
        }
        text += "\n\n[[finding]]\n" + tomlkit.dumps({key: value for key, value in entry.items() if value}).rstrip()
    with staged(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def _known(entry: _Entry, folder: Path) -> Known:
    for key in ("target", "arch", "kind", "reason"):
        if not _words(getattr(entry, key)):
            raise UsageError(f'it needs "{key}"')
    labels = [label for kind in KINDS.values() for label in kind.labels()]
    ops = tuple("|".join(_among(labels, "operation", op.split("|"))) for op in _words(entry.ops))
    kinds = frozenset(_among(Kind, "kind", entry.kind))
    when = {name: _lowered(value) for name, value in read_table(entry.when, '"when"').items()}
    pattern = Pattern(kinds, ops, when, next(iter(_among(Batching, "batching", entry.batching)), None), entry.message)
    text = entry.case.strip()
    case = parse_unbuilt(text if text.startswith("{") else read_text(folder / text)) if text else None
    if not (case and isinstance(case.context, ServerOptions)):  # a server's options have names of its own
        _check_settings(when, _words(entry.arch))
    versions = _words(entry.version) or ("*",)
    return Known(_words(entry.target)[0], versions, _words(entry.arch), pattern, entry.reason.strip(), case)


def _check_settings(when: dict[str, Any], archs: Sequence[str]) -> None:
    """A long-tail model's settings are its config's keys, which cannot be known here."""
    exact = {a.name: a for a in architectures()}
    if all("*" in arch or arch in exact for arch in archs):
        hparams = {field.name for a in exact.values() for field in dataclasses.fields(a.hparams)}
        for name in when.keys() - {*OPTION_NAMES, *hparams, "seed", "format"}:
            raise UsageError(unknown("option or hyperparameter", name, {*OPTION_NAMES, *hparams}))


def _among(choices: Iterable[T], what: str, value: Any) -> list[T]:
    by_word = {str(choice): choice for choice in choices}
    for word in set(_words(value)) - by_word.keys():
        raise UsageError(unknown(what, word, by_word))
    return [by_word[word] for word in _words(value)]


def _words(value: Any) -> tuple[str, ...]:
    """A value that may be one word or a list of them."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return tuple(word for item in items if (word := str(item).strip().lower()))


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return [_lowered(item) for item in value]
    return value.lower() if isinstance(value, str) else value
