"""The option that brings a lost hit back, if one does."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.findings.finding import Finding
from kvcheck.protocols.serving import ServingTarget
from kvcheck.protocols.serving_setup import options_of, with_settings
from kvcheck.workers.pool import Pool


def levers(target: ServingTarget, case: Case) -> Iterator[dict[str, Any]]:
    """Each changes one option."""
    options = options_of(target, case)
    for name, values in target.features(case.build_model(), options).levers.items():
        yield from ({name: value} for value in values if name in options and value != options[name])


def with_cure(finding: Finding, pool: Pool) -> Finding:
    target, failure = pool.target, finding.failure
    assert isinstance(target, ServingTarget)
    for lever in levers(target, finding.case):
        outcome = pool.run(with_settings(target, finding.case, lever))
        reused = outcome.reused_by(failure.request)
        if reused >= failure.allowed and not outcome.failure:
            explanation = f"{failure.explanation} With {lever_in_words(lever)}, it reuses {reused}."
            outcome = replace(finding.outcome, failure=replace(failure, explanation=explanation))
            return replace(finding, outcome=outcome, cure=lever)
    return finding


def lever_in_words(lever: dict[str, Any]) -> str:
    """As `--set` takes it."""
    [(name, value)] = lever.items()
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"
