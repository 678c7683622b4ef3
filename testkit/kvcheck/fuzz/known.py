"""Known-findings files: TOML that lists accepted findings, so that CI is red only on new ones."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kvcheck.cases.case import OPTION_NAMES, Case
from kvcheck.cases.files import format_case, load_case, parse_case
from kvcheck.cases.outcome import Kind
from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError
from kvcheck.fuzz.findings import Finding
from kvcheck.fuzz.patterns import BATCHING, LABELS, Pattern
from kvcheck.models.catalogue import canonical_name
from kvcheck.targets.protocol import Target, version_of
from kvengine import ModelError
from kvengine.ext import architectures, staged, unknown

FORMAT = 1
_REQUIRED = ("target", "arch", "kind", "reason")
_KEYS = (*_REQUIRED, "version", "ops", "when", "batching", "message", "case")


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
            and any(
                fnmatchcase(arch.lower(), name) or ("*" not in name and _alias(name) == arch) for name in self.archs
            )
        )


def _alias(name: str) -> str | None:
    try:
        return canonical_name(name)
    except ModelError:  # it may be an architecture that is not installed here
        return None


def load_known(path: str | os.PathLike[str]) -> list[Known]:
    text = read_text(path)
    try:
        data = _table(tomllib.loads(text), "the file", ("format", "finding"))
        if data.get("format", FORMAT) != FORMAT:
            raise UsageError(f"the format is {data['format']!r}; this version of kvcheck reads format {FORMAT}")
        if not isinstance(entries := data.get("finding", []), list):
            raise UsageError("each entry starts with [[finding]], in double brackets")
    except (tomllib.TOMLDecodeError, RecursionError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    known = []
    for number, entry in enumerate(entries, 1):
        try:
            known.append(_entry(entry, Path(path).parent))
        except UsageError as error:
            raise UsageError(f"{path}: finding {number}: {error}") from None
    return known


def append_known(path: Path, target: Target, groups: Sequence[Sequence[Finding]]) -> None:
    """Add an entry for each group of findings with one pattern. What the file says already stays as it is."""
    text = read_text(path).rstrip() if path.exists() else f"format = {FORMAT}"
    for group in groups:
        first, pattern = group[0], group[0].pattern
        when = ", ".join(f"{_toml(name)} = {_toml(value)}" for name, value in pattern.when.items())
        case = format_case(first.case).replace("'", "\\u0027")
        values = {
            "target": _toml(target.name),
            "version": _toml(version_of(target)),
            "arch": _toml([finding.case.arch for finding in group]),
            "kind": _toml(sorted({kind for finding in group for kind in finding.pattern.kinds})),
            "ops": _toml(pattern.ops),
            "when": when and f"{{ {when} }}",
            "batching": pattern.batching and _toml(pattern.batching),
            "message": pattern.message and _toml(pattern.message),
            "reason": _toml(f"Not yet explained: {first.failure.message.splitlines()[0]}"),
            "case": f"'''\n{case}'''",
        }
        text += "\n\n[[finding]]\n" + "\n".join(f"{key} = {value}" for key, value in values.items() if value)
    with staged(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _entry(data: Any, folder: Path) -> Known:
    data = _table(data, "the entry", _KEYS)
    for key in _REQUIRED:
        if key not in data or not _words(data, key):
            raise UsageError(f'it needs "{key}"')
    for key in ("target", "reason", "batching", "message", "case"):
        if not isinstance(data.get(key, ""), str):
            raise UsageError(f'"{key}" must be text')
    ops = tuple("|".join(part.strip() for part in op.split("|")) for op in _words(data, "ops"))
    batching = _words(data, "batching")
    for what, given, choices in (
        ("kind", _words(data, "kind"), tuple(Kind)),
        ("operation", [part for op in ops for part in op.split("|")], LABELS),
        ("batching", batching, tuple(BATCHING)),
    ):
        for word in given:
            if word not in choices:
                raise UsageError(unknown(what, word, choices))
    when = {k: _lowered(v) for k, v in _table(data.get("when", {}), '"when"', None).items()}
    _check_settings(when, _words(data, "arch"))
    kinds = frozenset(map(Kind, _words(data, "kind")))
    pattern = Pattern(kinds, ops, when, batching[0] if batching else None, data.get("message", ""))
    text = data.get("case", "").strip()
    case = parse_case(text) if text.startswith("{") else load_case(folder / text) if text else None
    versions = _words(data, "version") or ("*",)
    return Known(_words(data, "target")[0], versions, _words(data, "arch"), pattern, data["reason"].strip(), case)


def _check_settings(when: dict[str, Any], archs: Sequence[str]) -> None:
    """A long-tail model's settings are its config's keys, which cannot be known here."""
    exact = {a.name: a for a in architectures()}
    if all("*" in arch or arch in exact for arch in archs):
        hparams = {field.name for a in exact.values() for field in dataclasses.fields(a.hparams)}
        for name in when.keys() - {*OPTION_NAMES, *hparams, "seed", "format"}:
            raise UsageError(unknown("option or hyperparameter", name, {*OPTION_NAMES, *hparams}))


def _table(data: Any, what: str, keys: Sequence[str] | None) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise UsageError(f"{what} must be a table")
    table = {key.lower(): value for key, value in data.items()}
    if len(table) < len(data):
        raise UsageError(f"{what} gives a key twice, in different letter cases")
    for key in table:
        if keys is not None and key not in keys:
            raise UsageError(unknown("key", key, keys))
    return table


def _words(data: dict[str, Any], key: str) -> tuple[str, ...]:
    """A value that may be one word or a list of them."""
    items = value if isinstance(value := data.get(key, []), list) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise UsageError(f'"{key}" must be text in quotes, or a list of such, not {value!r}')
    return tuple(word for item in items if (word := str(item).strip().lower()))


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return [_lowered(item) for item in value]
    return value.lower() if isinstance(value, str) else value
