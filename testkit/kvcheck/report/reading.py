"""Reading a JSON report back, to go on from it or to merge it. Keys that older reports lack have defaults."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert

from kvcheck.cases.files import parse_unbuilt, read_operation, require_format
from kvcheck.cases.outcome import Extremes, Failure, Outcome, Status, Step, Tally
from kvcheck.cases.picture import Mark, Picture, Shade
from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import Pattern
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Commands, Report, key_of
from kvcheck.report.json_report import FORMAT
from kvcheck.search.results import Conclusion, Result

_AS_THEY_ARE = ("name", "n_cases", "seconds", "blunt", "n_excused", "n_lost", "untried", "trouble", "essential")


def read_report(path: Path) -> Report:
    text = read_text(path)
    try:
        require_format(data := json.loads(text), FORMAT)
        return _report(data)
    except KeyError as error:
        raise UsageError(f"{path} is not a report of kvcheck's: it lacks {error}") from None
    except (UsageError, ValidationError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not a report of kvcheck's: {error}") from None


def _report(data: dict[str, Any]) -> Report:
    results, filed = {result.name: result for result in (_result(each, data) for each in data["results"])}, {}
    for key in ("findings", "fixed", Standing.OLD, Standing.UNCLEAR):
        standing = key if isinstance(key, Standing) else Standing.NEW
        for entry in data.get(key, ()):
            also = entry.get("also", [entry | {"row": arch} for arch in entry["archs"][1:]])
            findings = [_finding(each, standing) for each in (entry, *also)]
            for finding in findings:
                getattr(results[finding.row], key if standing is Standing.NEW else "old").append(finding)
            if entry["replay"]:
                filed[key_of(findings[0])] = convert(entry, Commands)
    shard = convert(data.get("shard"), tuple[int, int] | None)
    header = {key: data[key] for key in ("strict", "interrupted", "baseline") if key in data}
    return Report(data["target"], data["version"], data["seed"], [*results.values()], filed, shard=shard, **header)


def _result(data: dict[str, Any], report: dict[str, Any]) -> Result:
    result = Result(
        data["arch"],
        data["memory"],
        OracleKind(data["oracle"]),
        data["reached"],
        tuple(report["quirks"]),
        tally=convert(data | {"extremes": Extremes(**data.get("extremes", {}))}, Tally),
        unsupported=Counter(data["unsupported"]),
        n_unopened=data.get("n_unopened", data["n_cases"] * (data["verdict"] == Conclusion.SKIPPED)),
        not_sent=convert(data.get("not_sent"), tuple[int, ...] | None),
        target=(report["target"], report["version"]),
        **{key: data[key] for key in _AS_THEY_ARE if key in data},
    )
    result.other_arithmetic.update({(*e["settings"],): e["n_cases"] for e in data.get("other_arithmetic", ())})
    result.known.update(_known(data.get("known", [])))
    result.gone, result.too_common = ([*_known(data.get(key, []))] for key in ("gone", "too_common"))
    return result


def _known(entries: list[dict[str, Any]]) -> dict[Known, int]:
    return {Known(each["number"], each["reason"], rate=each["rate"]): each["n_cases"] for each in entries}


def _finding(data: dict[str, Any], standing: Standing) -> Finding:
    case, replays = parse_unbuilt(json.dumps(data["case"])), data.get("replays", {"failed": 1, "run": 1})
    pattern = convert({"kinds": [data["kind"]]} | data["pattern"], Pattern)
    steps = (Step(read_operation(s["op"]), Status(s["status"]), s["note"], s["probe"]) for s in data["steps"])
    other = data.get("in_baseline")
    return Finding(
        case,
        Outcome(tuple(steps), convert(data | {"flaky": pattern.flaky}, Failure), reached=pattern.reached),
        pattern,
        data["n_ops_before"],
        tuple(map(_picture, data.get("pictures", ()))),
        (replays["failed"], replays["run"]),
        data.get("n_cases", 1),
        data.get("row", case.arch),
        standing,
        other and Outcome(failure=convert(other["failure"], Failure | None), unsupported=other["unsupported"]),
    )


def _picture(lanes: dict[str, list[str]]) -> Picture:
    return {
        name: {
            pos: Mark(letter, Shade[shade.upper()], meaning)
            for first, last, shade, letter, meaning in (run.split(" ", 4) for run in runs)
            for pos in range(int(first), int(last) + 1)
        }
        for name, runs in lanes.items()
    }
