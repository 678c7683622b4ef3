"""`kvcheck replay`."""

from dataclasses import replace
from pathlib import Path

from kvcheck.cases.case import split_settings
from kvcheck.cases.files import load_case
from kvcheck.commands import FINDINGS, PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.errors import UsageError
from kvcheck.fuzz.runner import Runner
from kvcheck.report.text import describe_failure, describe_setup, describe_steps, worst_error
from kvcheck.targets.choice import TargetChoice


def main(*, file: Path, target: str, backend: str, lib: str | None, settings: list[str] | None, timeout: float) -> int:
    case = load_case(file)
    hparams, options = split_settings(parse_settings(settings))
    case = replace(case, model={**case.model, **hparams}, context=replace(case.context, **options))
    case.build_model()
    with Runner(TargetChoice(target, backend.lower(), lib), timeout=timeout) as runner:
        outcome = runner.run(case)
    if outcome.failure:
        print("\n".join(filter(None, (describe_failure(case, outcome), outcome.failure.details))))
        return FINDINGS
    print("\n".join((describe_setup(case), *describe_steps(outcome))))
    if not outcome.tally.n_decodes:
        raise UsageError(f"nothing was checked: {outcome.unsupported or 'no decode returned logits'}")
    print(f"passed: {outcome.tally.n_ops} operations with the probes; error / tolerance {worst_error(outcome.tally)}")
    return PASSED
