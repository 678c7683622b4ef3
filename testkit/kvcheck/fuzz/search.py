"""The search: draw cases, run them, and shrink each new kind of failure."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcheck.cases.case import Case, ContextOptions, split_settings
from kvcheck.errors import UsageError
from kvcheck.fuzz.coverage import possible_states
from kvcheck.fuzz.findings import Finding
from kvcheck.fuzz.outcome import Outcome, Tally
from kvcheck.fuzz.runner import Runner
from kvcheck.fuzz.shrink import shrink
from kvcheck.fuzz.strategies import cases, draw
from kvcheck.models.catalogue import build_model

EXAMPLES = 100
_DRAWN_AT_ONCE = 25


@dataclass(frozen=True, kw_only=True)
class Budget:
    seed: int = 0
    examples: int | None = None
    """Cases for each architecture. Without it: as many as fit in `seconds`, or else the default number."""
    seconds: float | None = None
    max_findings: int = 20

    def __post_init__(self) -> None:
        for name in ("examples", "seconds", "max_findings"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{name} must be more than 0, not {value}")

    @property
    def n_cases(self) -> int | None:
        return self.examples or (None if self.seconds else EXAMPLES)


@dataclass
class Result:
    """Of the search on one architecture. It is filled in as the search goes, so an interrupt loses nothing."""

    arch: str
    memory: str
    reached: dict[str, int]
    """How many cases reached each state that this memory can be in."""
    n_cases: int = 0
    tally: Tally = field(default_factory=Tally)
    """The worst error is that of the cases which passed."""
    findings: list[Finding] = field(default_factory=list)
    unsupported: Counter[str] = field(default_factory=Counter)
    """The cases that the target could not run, by reason."""

    @property
    def verdict(self) -> str:
        return "failed" if self.findings else "passed" if self.tally.n_decodes else "skipped"


class Search:
    def __init__(self, runner: Runner, arch: str, budget: Budget, fixed: Mapping[str, Any]) -> None:
        """Raises at once if the architecture or a fixed value is not valid."""
        hparams, options = split_settings(fixed)
        model = build_model(arch, hparams)
        ContextOptions(**options)
        spec = model.memory_spec
        self.result = Result(model.arch, spec.kind, dict.fromkeys(possible_states(spec), 0))
        self._runner = runner
        self._budget = budget
        self._fixed = fixed

    def run(self, on_progress: Callable[[Result], None] = lambda result: None) -> Result:
        result, budget = self.result, self._budget
        deadline = time.monotonic() + (budget.seconds or float("inf"))
        for case, outcome in self._runner.run_all(itertools.islice(self._cases(), budget.n_cases)):
            self._count(self._settle(case, outcome))
            on_progress(result)
            if time.monotonic() > deadline or len(result.findings) >= budget.max_findings:
                break
        return result

    def _cases(self) -> Iterator[Case]:
        strategy = cases(self._runner.target, self.result.arch, self._fixed)
        for chunk in itertools.count():
            yield from draw(strategy, _DRAWN_AT_ONCE, self._budget.seed * 2**32 + chunk)

    def _settle(self, case: Case, outcome: Outcome) -> Outcome:
        """Steer a failing case round the findings so far. If it still fails, that is another one."""
        findings = self.result.findings
        for finding in findings * 2:  # avoiding one can uncover an earlier one
            if outcome.failure and outcome.failure.kind is finding.failure.kind:
                avoided = finding.pattern.avoided(case)
                if avoided != case:
                    case, outcome = avoided, self._runner.run(avoided)
        if outcome.failure and not any(
            f.failure.kind is outcome.failure.kind and f.pattern.triggers(case) == [] for f in findings
        ):
            n_ops = self.result.tally.n_ops + outcome.tally.n_ops
            findings.append(Finding(case, outcome, n_ops))  # kept as it is if shrinking is interrupted
            findings[-1] = Finding(*shrink(case, outcome, self._runner.run, self._fixed), n_ops)
            if any(earlier.pattern == findings[-1].pattern for earlier in findings[:-1]):
                findings.pop()
        return outcome

    def _count(self, outcome: Outcome) -> None:
        result, tally = self.result, outcome.tally
        result.n_cases += 1
        result.tally += Tally(tally.n_ops, tally.n_decodes, tally.n_near_ties) if outcome.failure else tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += 1
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1
