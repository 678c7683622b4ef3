"""The search: draw cases, run them, and shrink each new kind of failure."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from kvcheck.cases.case import Case, ContextOptions, split_settings
from kvcheck.cases.outcome import Outcome, Tally
from kvcheck.fuzz.bluntness import hidden_faults
from kvcheck.fuzz.coverage import possible_states
from kvcheck.fuzz.findings import Finding
from kvcheck.fuzz.known import Known
from kvcheck.fuzz.maker import CaseMaker
from kvcheck.fuzz.options import SearchOptions
from kvcheck.fuzz.patterns import SILENT, Pattern, labels
from kvcheck.fuzz.results import Result
from kvcheck.fuzz.runner import Runner
from kvcheck.fuzz.shrink import shrink
from kvcheck.fuzz.strategies import entropies
from kvcheck.models.catalogue import build_model, settings_for
from kvengine import Model


class Search:
    def __init__(self, runner: Runner, arch: str, options: SearchOptions, known: Sequence[Known] = ()) -> None:
        """Raises at once if the architecture or a fixed value is not valid."""
        hparams, context = split_settings(options.fixed)
        hparams = settings_for(arch, hparams, getattr(runner.target, "model_format", None))
        capabilities = runner.target.capabilities(build_model(arch, hparams), ContextOptions(**context))
        hparams = hparams if "path" in hparams else {**capabilities.hparams, **hparams}
        options = dataclasses.replace(options, fixed={**hparams, **context})
        model, quirks = build_model(arch, hparams), capabilities.quirks
        oracle = "exact" if isinstance(model, Model) and not options.self_replay else "self-replay"
        reached = dict.fromkeys(possible_states(model.memory_spec), 0)
        self.result = Result(model.arch, model.memory_spec.kind, oracle, reached, tuple(rule.text for rule in quirks))
        self._runner = runner
        self._options = options
        self._known = [entry for entry in known if entry.is_for(runner.target, model.arch)]

    def steps(self) -> Iterator[None]:
        """Runs one case at each step."""
        options = self._options
        make = CaseMaker(self._runner.target, self.result.arch, options.fixed, options.strict, options.self_replay)
        drawn = entropies(options.seed, options.length)
        share = itertools.islice(drawn, options.shard[0] - 1, options.limit, options.shard[1])
        self._confirm_known()
        for entropy, outcome in self._runner.run_drawn(make, share):
            self._count(self._follow_up(make(entropy), outcome) if outcome.failure else outcome)
            yield
            if len(self.result.findings) >= options.max_findings:
                return

    def replay(self, case: Case) -> Outcome:
        """Run one case. A failure that is not known becomes a finding as it is, without shrinking."""
        self._confirm_known()
        if "format" in self._options.fixed:  # which form of a long-tail model this target loads
            case = dataclasses.replace(case, model={"format": self._options.fixed["format"], **case.model})
        case, outcome, is_new = self._settle(case, self._runner.run(case))
        if is_new and outcome.failure:
            outcome = self._runner.explained(case, outcome)
            assert outcome.failure is not None
            self.result.findings.append(Finding(case, outcome, Pattern.of(case, outcome.failure, self._runner.run)))
        self._count(outcome)
        return outcome

    def measure_bluntness(self) -> None:
        self.result.blunt = hidden_faults(self._runner.target, self.result.arch, self._options.fixed)

    def _confirm_known(self) -> None:
        for entry in self._known:
            outcome = entry.case and self._runner.run_once(entry.case)
            if outcome and not outcome.failure and not outcome.unsupported:
                self.result.gone.append(entry)
            else:
                self.result.known[entry] = 0

    def _follow_up(self, case: Case, failed: Outcome) -> Outcome:
        case, outcome, is_new = self._settle(case, failed)
        if is_new:
            self._record(case, outcome, self.result.tally.n_ops + outcome.tally.n_ops)
        return outcome

    def _settle(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome, bool]:
        """Steer a failing case round what is known and found so far. The flag says that it fails in a new way."""
        seen: list[Known | Finding] = [*self.result.known, *self.result.findings]
        while outcome.failure:
            sent = dataclasses.replace(case, ops=case.ops[: len(outcome.steps)])  # later steps cannot be the cause
            fitting = [each for each in seen if each.pattern.fits(sent, outcome.failure)]
            if not fitting:
                return case, outcome, True
            best = max(fitting, key=lambda each: (each.pattern.avoided(case).ops != case.ops, len(each.pattern.ops)))
            if isinstance(best, Known):
                self.result.known[best] += 1
            if (avoided := best.pattern.avoided(case)).ops == case.ops:
                break
            case, outcome = avoided, self._runner.run(avoided)
        return case, outcome, False

    def _record(self, case: Case, outcome: Outcome, n_ops: int) -> None:
        findings, run = self.result.findings, self._runner.run
        assert outcome.failure is not None
        # Kept as it is, should the shrinking be interrupted.
        findings.append(Finding(case, outcome, Pattern(frozenset({outcome.failure.kind}), labels(case)), n_ops))
        seen = [*(entry.pattern for entry in self.result.known), *(finding.pattern for finding in findings[:-1])]
        case, outcome = shrink(case, outcome, run, self._options.fixed, seen)
        outcome = self._runner.explained(case, outcome)
        assert outcome.failure is not None
        new = Finding(case, outcome, Pattern.of(case, outcome.failure, run), n_ops)
        findings.pop()
        for i, old in enumerate(findings):
            if self._explains(old, new):
                findings[i] = _with_kinds_of(old, new)
                return
        for old in [old for old in findings if self._explains(new, old)]:
            findings.remove(old)
            new = dataclasses.replace(_with_kinds_of(new, old), n_ops_before=min(old.n_ops_before, new.n_ops_before))
        findings.append(new)

    def _explains(self, general: Finding, special: Finding) -> bool:
        """Whether one is the other with extra steps."""
        kinds = general.pattern.kinds | special.pattern.kinds
        return (
            (len(kinds) == 1 or kinds <= SILENT)
            and general.pattern.ops[-1:] == special.pattern.ops[-1:]
            and general.pattern.message == special.pattern.message
            and general.pattern.occurs_in(special.case)
            and not self._runner.run(general.pattern.avoided(special.case)).failure
        )

    def _count(self, outcome: Outcome) -> None:
        result, tally = self.result, outcome.tally
        result.n_cases += 1
        result.tally += Tally(tally.n_ops, tally.n_decodes, tally.n_near_ties) if outcome.failure else tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += 1
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1


def take_turns(searches: Sequence[Search], seconds: float | None) -> Iterator[Result]:
    """Run the searches a case at a time, yielding after each, so that the first finding comes early."""
    deadline = time.monotonic() + (seconds or float("inf"))
    waiting = deque((search.result, search.steps()) for search in searches)
    while waiting:
        (result, steps), start = waiting.popleft(), time.monotonic()
        running = next(steps, False) is None
        result.seconds += time.monotonic() - start
        if running and time.monotonic() < deadline:
            waiting.append((result, steps))
        yield result


def _with_kinds_of(finding: Finding, other: Finding) -> Finding:
    pattern = dataclasses.replace(finding.pattern, kinds=finding.pattern.kinds | other.pattern.kinds)
    return dataclasses.replace(finding, pattern=pattern)
