"""The JSON that passes between the harness and a worker process."""

import dataclasses
from typing import Any, NewType

from kvcheck.cases.case import Case
from kvcheck.cases.files import case_from_json, case_to_json, op_from_json, op_to_json
from kvcheck.cases.outcome import Failure, Kind, Outcome, Status, Step, Tally
from kvcheck.fuzz.maker import CaseMaker
from kvcheck.targets.protocol import Target

Request = NewType("Request", dict[str, Any])


def case_request(case: Case, *, explain: bool) -> Request:
    return Request({"case": case_to_json(case), "explain": explain})


def draw_request(make: CaseMaker, entropy: bytes) -> Request:
    maker = {"arch": make.arch, "fixed": dict(make.fixed), "strict": make.strict, "self_replay": make.self_replay}
    return Request({"maker": maker, "entropy": entropy.hex(), "explain": False})


def requested_case(request: Request, target: Target) -> Case:
    if "case" in request:
        return case_from_json(request["case"])
    return CaseMaker(target, **request["maker"])(bytes.fromhex(request["entropy"]))


def step_to_json(step: Step) -> dict[str, Any]:
    return {"op": op_to_json(step.op), "status": step.status, "note": step.note, "probe": step.probe}


def step_from_json(data: dict[str, Any]) -> Step:
    return Step(op_from_json(data["op"]), Status(data["status"]), data["note"], data["probe"])


def outcome_to_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "steps": [step_to_json(step) for step in outcome.steps],
        "failure": outcome.failure and dataclasses.asdict(outcome.failure),
        "tally": dataclasses.asdict(outcome.tally),
        "reached": sorted(outcome.reached),
        "unsupported": outcome.unsupported,
    }


def outcome_from_json(data: dict[str, Any]) -> Outcome:
    failure = data["failure"] and Failure(**{**data["failure"], "kind": Kind(data["failure"]["kind"])})
    steps = tuple(map(step_from_json, data["steps"]))
    return Outcome(steps, failure, Tally(**data["tally"]), frozenset(data["reached"]), data["unsupported"])
