"""The JSON that passes between the harness and a worker process."""

import dataclasses
from typing import Any

from kvcheck.cases.files import op_from_json, op_to_json
from kvcheck.cases.outcome import Failure, Kind, Outcome, Status, Step, Tally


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
