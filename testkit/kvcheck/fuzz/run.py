"""Running one case against a target, and judging every step. Fuzzing, shrinking and replay all come through here."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcheck.cases.case import Case
from kvcheck.cases.ops import Decode, Feed, Load, Op, SeqRm
from kvcheck.cases.outcome import AFTER_A_REFUSAL, Failure, Kind, Outcome, Status, Step, Tally
from kvcheck.errors import Unsupported, UsageError
from kvcheck.fuzz import coverage
from kvcheck.fuzz.baseline import require_same_arithmetic
from kvcheck.fuzz.logits import Expectation
from kvcheck.fuzz.oracles import ExactOracle, Oracle, oracle_for
from kvcheck.oracle.contract import NO_ROOM, Duty, Verdict, judge, oldest_returning, pos_min_range
from kvcheck.oracle.explain import Event, explain_row
from kvcheck.oracle.history import History
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import CannotShift, Capabilities, Target
from kvengine import Refused

PROBE_TOKENS = (1, 101)
"""Two, because one can happen to ignore the wrong key. Each is a decode of its own: the plainest there is."""

Watcher = Callable[[Step], None]
"""Told of each step before it is sent, as failed, and again once it has been judged."""


class _Failed(Exception):
    def __init__(self, kind: Kind, message: str, details: str = "", **more: Any) -> None:
        self.failure = Failure(kind, message, details, **more)


def run_case(target: Target, case: Case, *, explain: bool = False, watch: Watcher = lambda step: None) -> Outcome:
    """Run the case's operations in this process, then probe every live sequence."""
    model = case.build_model()
    capabilities = target.capabilities(model, case.context)
    try:
        oracle = oracle_for(target, case)
        driver = Driver(target.open(model, case.context), capabilities)
    except Unsupported as reason:
        return Outcome(unsupported=str(reason))
    except UsageError:
        raise
    except Exception as error:
        return Outcome(failure=_raised(error).failure)
    run = _Run(driver, oracle, capabilities, case, watch, explain)
    failure = None
    try:
        for op in case.ops:
            run.step(op)
        run.probe()
    except _Failed as failed:
        failure = failed.failure
    except Unsupported as reason:
        return Outcome(unsupported=str(reason))
    finally:
        driver.close()
        oracle.close()
    if failure and failure.kind is Kind.WRONG_LOGITS:
        try:
            _guarded(require_same_arithmetic, target, case, run.tokens_of(failure.seq or 0))
        except Unsupported as reason:
            return Outcome(unsupported=str(reason))
        except _Failed:
            pass  # no baseline to be had, so the failure stands
    return Outcome(tuple(run.steps), failure, run.tally, frozenset(run.reached))


class _Run:
    def __init__(
        self, driver: Driver, oracle: Oracle, capabilities: Capabilities, case: Case, watch: Watcher, explain: bool
    ) -> None:
        self.steps: list[Step] = []
        self.tally = Tally()
        self.reached: set[str] = set()
        self._driver = driver
        self._oracle = oracle
        self._capabilities = capabilities
        self._history = History.empty(case.build_model(), case.context)
        self._strict = case.strict
        self._watch = watch
        self._events: list[Event] | None = [] if explain else None

    def tokens_of(self, seq: int) -> list[int]:
        return [entry.record.token for entry in self._history.seqs[seq].entries]

    def probe(self) -> None:
        """Only at the end: a decode flushes pending work, and would hide the faults in it."""
        live = self._history.live()
        refused = [seq for seq in live if not self._probe(seq)]
        for seq in [seq for seq in live if seq not in refused] if refused else ():
            self.step(SeqRm(seq), probe=True)
        for seq in refused:  # the cache was full: give up as little as it takes
            if not self._probe(seq):
                self.step(SeqRm(seq, None, self._history.seqs[seq].entries[0].pos + 1), probe=True)
                self._probe(seq)
            if seq != refused[-1]:
                self.step(SeqRm(seq), probe=True)

    def _probe(self, seq: int) -> bool:
        first, second = (Decode((Feed((seq,), (token % self._history.model.n_vocab,)),)) for token in PROBE_TOKENS)
        if accepted := self.step(first, probe=True):
            self.step(second, probe=True)
        return accepted

    def step(self, op: Op, *, probe: bool = False) -> bool:
        """Whether the target accepted the operation."""
        self.steps.append(Step(op, Status.FAILED, probe=probe))
        self._watch(self.steps[-1])
        status, note = self._try(op)
        self.steps[-1] = dataclasses.replace(self.steps[-1], status=status, note=note)
        self._watch(self.steps[-1])
        return status is Status.ACCEPTED

    def _try(self, op: Op) -> tuple[Status, str]:
        before = self._history
        if isinstance(op, Load) and op.slot not in before.slots:
            return Status.NOT_SENT, "nothing was saved in this slot"
        verdict = judge(before, op)
        if objection := self._capabilities.objection(before, op, verdict, strict=self._strict):
            return Status.NOT_SENT, objection
        if self._capabilities.asks_pos_min and self._needs_evicted(op, verdict):
            return Status.NOT_SENT, "seq_pos_min says that a token which this brings back into view is gone"
        self.tally += Tally(n_ops=1)
        try:
            result = _guarded(self._driver.send, before, op)
        except Refused as refusal:
            self._check_refusal(op, verdict, refusal)
            self._check_bounds(AFTER_A_REFUSAL)
            return Status.REFUSED, str(refusal)
        if verdict.duty is Duty.MUST_REFUSE:
            raise _Failed(Kind.MISSING_REFUSAL, f"{op.name} was accepted, although {verdict.reason}")
        self._history = verdict.after
        if self._events is not None:
            self._events.append(Event(len(self.steps), op, before, verdict.after))
        if isinstance(op, Decode):
            self._check_logits(before, op, result)
        else:
            self._oracle.edited(before, op)
        self.reached.update(coverage.reached(before, op, self._history, self._check_bounds()))
        return Status.ACCEPTED, ""

    def _check_refusal(self, op: Op, verdict: Verdict, refusal: Refused) -> None:
        if verdict.reason == NO_ROOM:
            self.reached.add(coverage.FULL)
        if verdict.duty is not Duty.MUST_ACCEPT or (
            isinstance(refusal, CannotShift) and op.name in ("seq_add", "seq_div")
        ):
            return
        if not any(rule.applies(self._history, op, verdict) for rule in self._capabilities.refusals):
            raise _Failed(Kind.WRONG_REFUSAL, f"{op.name} must be accepted here, but was refused: {refusal}")

    def _check_bounds(self, when: str = "") -> list[int]:
        lowest = []
        for seq, (low, high) in enumerate(_guarded(self._driver.bounds, len(self._history.seqs))):
            first, last = pos_min_range(self._history, seq)
            highest = self._history.seqs[seq].next_pos - 1
            if high != highest:
                raise _Failed(
                    Kind.WRONG_BOUNDS, f"seq_pos_max({seq}) is {high}{when}, and should be {highest}", seq=seq
                )
            if not first <= low <= last:
                wanted = first if first == last else f"from {first} to {last}"
                raise _Failed(Kind.WRONG_BOUNDS, f"seq_pos_min({seq}) is {low}{when}, and should be {wanted}", seq=seq)
            lowest.append(low)
        return lowest

    def _check_logits(self, before: History, op: Decode, result: Any) -> None:
        expected = Expectation(self._oracle, before, op, self._history, self._capabilities.arithmetic)
        if not expected.has_shape(result):
            raise _Failed(
                Kind.WRONG_SHAPE, f"the logits have the shape {np.shape(result)}, and should have {expected.shape}"
            )
        tally, wrong = expected.compare(result)
        self.tally += tally
        if wrong is None:
            return
        explanation = ""
        if self._events is not None and isinstance(self._oracle, ExactOracle):
            explanation = expected.misplaced(wrong) or explain_row(self._oracle.model, self._events, wrong)
        where = f"sequence {wrong.seq} at position {wrong.entry.pos}"
        message = f"the logits of {where} are off by {wrong.error:.2g} (tolerance {wrong.tolerance:.2g})"
        raise _Failed(Kind.WRONG_LOGITS, message, explanation=explanation, seq=wrong.seq, pos=wrong.entry.pos)

    def _needs_evicted(self, op: Op, verdict: Verdict) -> bool:
        """Whether the edit brings back a token that, by `seq_pos_min`, is gone."""
        returning = oldest_returning(self._history, op, verdict.after)
        bounds = _guarded(self._driver.bounds, len(self._history.seqs)) if returning else []
        return any(not bounds or pos < bounds[seq][0] for seq, pos in returning.items())


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    """Only what the target raises is a failure. A fault of the harness must surface as one."""
    try:
        return call(*arguments)
    except (Refused, UsageError):
        raise
    except Exception as error:
        raise _raised(error) from None


def _raised(error: Exception) -> _Failed:
    return _Failed(Kind.EXCEPTION, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
