"""Reading a JSON report back, to go on from it or to merge it. Keys that older reports lack have defaults."""

import json
import re
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert

from kvcheck.cases.files import parse_unbuilt, read_operation, require_format
from kvcheck.cases.outcome import KINDS_OF_FAILURE, Failure, Kind, Outcome, Status, Step, kind_named
from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Citation, Finding, OnDevice, Standing
from kvcheck.findings.patterns import Pattern
from kvcheck.report.contents import Commands, Report, key_of
from kvcheck.report.json_report import FORMAT
from kvcheck.report.lanes import StoredLane
from kvcheck.report.rows import from_row
from kvcheck.search.options import MOST_SHARDS
from kvengine.ext import unknown

_LISTS = ("findings", "fixed", Standing.OLD, Standing.UNCLEAR)
_MOST_MARKS = 20_000_000
_SHORT_FORM = r'(?i)"\s*(repeat|count|[^"]*\d\s*-\s*\d[^"]*)\s*":'
"""Each could stand for 100,000 tokens."""


def read_report(path: Path) -> Report:
    text = read_text(path)
    try:
        data = json.loads(text)
        require_format(data, FORMAT)
        return _report(data)
    except KeyError as error:
        raise UsageError(f"{path} is not a report of kvcheck's: it lacks {error}") from None
    except (UsageError, ValidationError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not a report of kvcheck's: {error}") from None


def _report(data: dict[str, Any]) -> Report:
    rows = (from_row(row, quirks=data["quirks"], target=(data["target"], data["version"])) for row in data["results"])
    results, filed = {result.name: result for result in rows}, {}
    for key in _LISTS:
        standing = key if isinstance(key, Standing) else Standing.NEW
        for fault in data.get(key, ()):
            also = fault.get("also", [fault | {"row": arch} for arch in fault["archs"][1:]])
            findings = [_finding(each, standing) for each in (fault, *also)]
            for finding in findings:
                getattr(results[finding.row], key if standing is Standing.NEW else "old").append(finding)
            if fault["replay"]:
                filed[key_of(findings[0])] = convert(fault, Commands)
    findings = [finding for result in results.values() for finding in result.listed]
    if sum(len(lane) for each in findings for picture in each.pictures for lane in picture.values()) > _MOST_MARKS:
        raise UsageError(f"its pictures have more than {_MOST_MARKS:,} marks")
    shard = convert(data.get("shard"), tuple[int, int] | None)
    if shard and not 1 <= shard[0] <= shard[1] <= MOST_SHARDS:
        raise UsageError(f"there is no shard {shard[0]} of {shard[1]}")
    header: dict[str, Any] = {key: data[key] for key in ("strict", "interrupted", "baseline") if key in data}
    header["settings"] = convert(data.get("settings"), dict[str, Any] | None)
    header["sources"] = convert(data.get("sources", {}), dict[str, list[int]])
    return Report(data["target"], data["version"], data["seed"], [*results.values()], filed, shard=shard, **header)


def _finding(data: dict[str, Any], standing: Standing) -> Finding:
    if re.search(_SHORT_FORM, json.dumps(data["case"]["ops"])):
        raise UsageError("a case in it has a short form, which no report uses")
    case, replays = parse_unbuilt(json.dumps(data["case"])), data.get("replays", {"failed": 1, "run": 1})
    pattern = convert({"kinds": [data["kind"]]} | data["pattern"], Pattern, dec_hook=_kind)
    steps = (Step(read_operation(s["op"]), Status(s["status"]), s["note"], s["probe"]) for s in data["steps"])
    other = data.get("in_baseline")
    return Finding(
        case,
        Outcome(
            tuple(steps), convert(data | {"flaky": pattern.flaky}, Failure, dec_hook=_kind), reached=pattern.reached
        ),
        pattern,
        data["n_ops_before"],
        tuple({name: StoredLane(runs) for name, runs in each.items()} for each in data.get("pictures", ())),
        (replays["failed"], replays["run"]),
        data.get("n_cases", 1),
        data.get("row", case.arch),
        standing,
        other
        and Outcome(
            failure=convert(other["failure"], Failure | None, dec_hook=_kind), unsupported=other["unsupported"]
        ),
        carried_to=convert(data.get("carried_to", ""), str),
        rates=convert(data.get("rates"), tuple[int, int, int] | None),
        catalogued=convert(data.get("catalogued"), Citation | None),
        on_device=convert(data.get("on_device"), OnDevice | None),
    )


def _kind(annotation: type, name: Any) -> Kind:
    if name not in KINDS_OF_FAILURE:
        raise ValueError(unknown("kind of failure", name, KINDS_OF_FAILURE))
    return kind_named(name)
