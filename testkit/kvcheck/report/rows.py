"""A `Result` as a row of the JSON report, and back. A field needs a line here only if JSON has no plain form for it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import msgspec

from kvcheck.cases.outcome import Extremes, Occasion, Tally
from kvcheck.findings.known import Known
from kvcheck.report.scope import describe_doubt
from kvcheck.search.results import Result, ShortCases, Verdict

_ELSEWHERE = ("findings", "old", "fixed", "quirks", "target")
"""The report has these once, for all its rows."""
_LISTS_OF_KNOWN = ("gone", "too_common", "too_wide")


class _Form(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def known_as_json(counts: Mapping[Known, int]) -> list[dict[str, Any]]:
    return [
        {"number": each.number, "reason": each.reason, "rate": each.rate, "n_cases": n} for each, n in counts.items()
    ]


def _known(entries: list[dict[str, Any]]) -> Counter[Known]:
    return Counter({Known(each["number"], each["reason"], rate=each["rate"]): each["n_cases"] for each in entries})


def checks_as_json(occasions: Counter[Occasion]) -> dict[str, Any]:
    checks = {}
    for name in sorted({each.check for each in occasions}):
        why = {each.obstacle: n for each, n in occasions.items() if each.check == name and each.obstacle}
        checks[name] = {"judged": occasions[Occasion(name)], "unjudged": sum(why.values()), "why": why}
    return checks


def _checks(checks: dict[str, Any]) -> Counter[Occasion]:
    counts = {name: {"": each["judged"], **each["why"]} for name, each in checks.items()}
    return Counter({Occasion(name, obstacle): n for name, each in counts.items() for obstacle, n in each.items()})


_FORMS = {
    "checks": _Form(checks_as_json, _checks),
    **dict.fromkeys(("known", "known_in_drawn"), _Form(known_as_json, _known)),
    "short": _Form(asdict, lambda data: msgspec.convert(data, ShortCases)),
    **dict.fromkeys(_LISTS_OF_KNOWN, _Form(known_as_json, lambda entries: [*_known(entries)])),
    **dict.fromkeys(("unsupported", "abandoned", "cache_on"), _Form(dict, Counter)),
    "other_arithmetic": _Form(
        lambda counts: [{"settings": names, "n_cases": n} for names, n in counts.items()],
        lambda entries: Counter({tuple(each["settings"]): each["n_cases"] for each in entries}),
    ),
}
_STORED = {each.name: each.type for each in fields(Result) if each.name not in (*_ELSEWHERE, "tally")}


def as_row(result: Result) -> dict[str, Any]:
    row = {name: getattr(result, name) for name in _STORED}
    row |= {name: {entry: result.known[entry] for entry in row[name]} for name in _LISTS_OF_KNOWN}
    row |= {name: form.write(row[name]) for name, form in _FORMS.items()}
    why = result.findings[0].failure.message if result.findings else describe_doubt(result) or None
    return (
        row | vars(result.tally) | {"extremes": result.tally.extremes._asdict(), "verdict": result.verdict, "why": why}
    )


def from_row(row: dict[str, Any], *, quirks: Sequence[str], target: tuple[str, str]) -> Result:
    """Older reports lack some keys."""
    row = {
        "n_unopened": row["n_cases"] if row["verdict"] == Verdict.SKIPPED else 0,
        "n_drawn": row["n_cases"],
        "known_in_drawn": row.get("known", []),
        "checks": {"logits": {"judged": row["n_decodes"], "why": {}}},
        **row,
    }
    if row.get("n_lost") and row["verdict"] == Verdict.INCONCLUSIVE:  # such cases were not yet findings
        row["trouble"] = row["why"]
    values = {
        name: _FORMS[name].read(row[name]) if name in _FORMS else msgspec.convert(row[name], annotation)
        for name, annotation in _STORED.items()
        if name in row
    }
    tally = msgspec.convert(row | {"extremes": Extremes(**row.get("extremes", {}))}, Tally)
    return Result(**values, tally=tally, quirks=tuple(quirks), target=target)
