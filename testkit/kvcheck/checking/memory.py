"""Running one case against a target, and judging every step. Fuzzing, shrinking and replay all come through here."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcheck.cases.case import Case
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Load, SeqRm, Shift
from kvcheck.cases.outcome import Failure, Kind, Outcome, Status, Step, Tally
from kvcheck.checking.calibration import require_same_arithmetic
from kvcheck.checking.logits import Expectation
from kvcheck.checking.replay_sessions import ReplaySessions
from kvcheck.checking.states import State, reached
from kvcheck.errors import Unsupported, UsageError
from kvcheck.explain.diagnosis import Event, explain_row
from kvcheck.oracle.choice import ExactOracle, oracle_for
from kvcheck.oracle.contract import Duty, Reason, Verdict, judge, oldest_returning, pos_min_range
from kvcheck.oracle.history import History
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import CannotShift, Target
from kvengine import Refused

PROBE_TOKENS = (1, 101)
"""Two, because one can happen to ignore the wrong key. Each is a decode of its own: the plainest there is."""

Watcher = Callable[[Step], None]
"""Told of each step before it is sent, as failed, and again once it has been judged."""


class Failed(Exception):
    def __init__(self, kind: Kind, message: str, details: str = "", **more: Any) -> None:
        self.failure = Failure(kind, message, details, **more)


def run_memory_case(target: Target, case: Case, explain: bool, watch: Watcher) -> Outcome:
    """Run the case's operations in this process, then probe every live sequence."""
    check, failure = MemoryCheck(target, case, explain, watch), None
    try:
        with contextlib.closing(check):
            check.open()
            for op in case.ops:
                check.step(op)
            check.probe()
    except Failed as failed:
        failure = failed.failure
    except Unsupported as reason:
        return Outcome(unsupported=str(reason))
    return Outcome(tuple(check.steps), failure, check.tally, frozenset(check.reached))


class MemoryCheck:
    """One session beside the history that it should have. A step that goes wrong raises `Failed`."""

    def __init__(self, target: Target, case: Case, explain: bool, watch: Watcher = lambda step: None) -> None:
        self.history = History.empty(case.build_model(), case.context)
        self.capabilities = target.capabilities(self.history.model, case.context)
        self.steps: list[Step] = []
        self.tally = Tally()
        self.reached: set[str] = set()
        self._target, self._case, self._watch = target, case, watch
        self._events: list[Event] | None = [] if explain else None
        self._cleanup = contextlib.ExitStack()

    def open(self) -> None:
        replayer = self._cleanup.enter_context(contextlib.closing(ReplaySessions(self._target, self._case)))
        self._oracle = oracle_for(self._case, replayer)
        self.session = _guarded(self._target.open, self.history.model, self._case.context)
        self._driver = self._cleanup.enter_context(contextlib.closing(Driver(self.session, self.capabilities)))

    def close(self) -> None:
        self._cleanup.close()

    def probe(self) -> None:
        """Only at the end: a decode flushes pending work, and would hide the faults in it."""
        live = self.history.live()
        refused = [seq for seq in live if not self._probe(seq)]
        for seq in [seq for seq in live if seq not in refused] if refused else ():
            self.step(SeqRm(seq), probe=True)
        for seq in refused:  # the cache was full: give up as little as it takes
            if not self._probe(seq):
                self.step(SeqRm(seq, None, self.history.seqs[seq].entries[0].pos + 1), probe=True)
                self._probe(seq)
            if seq != refused[-1]:
                self.step(SeqRm(seq), probe=True)

    def _probe(self, seq: int) -> bool:
        first, second = (Decode((Feed((seq,), (token % self.history.model.n_vocab,)),)) for token in PROBE_TOKENS)
        if accepted := self.step(first, probe=True):
            self.step(second, probe=True)
        return accepted

    def step(self, op: Operation, *, probe: bool = False) -> bool:
        """Whether the target accepted the operation."""
        self.steps.append(Step(op, Status.FAILED, probe=probe))
        self._watch(self.steps[-1])
        status, note = self._try(op)
        self.steps[-1] = dataclasses.replace(self.steps[-1], status=status, note=note)
        self._watch(self.steps[-1])
        return status is Status.ACCEPTED

    def _try(self, op: Operation) -> tuple[Status, str]:
        before = self.history
        if isinstance(op, Load) and op.slot not in before.slots:
            return Status.NOT_SENT, "nothing was saved in this slot"
        verdict = judge(before, op)
        if objection := self.capabilities.objection(before, op, verdict, strict=self._case.strict):
            return Status.NOT_SENT, objection
        if self.capabilities.asks_pos_min and self._needs_evicted(op, verdict):
            return Status.NOT_SENT, "seq_pos_min says that a token which this brings back into view is gone"
        self.tally += Tally(n_ops=1)
        try:
            result = _guarded(self._driver.send, before, op)
        except Refused as refusal:
            self._check_refusal(op, verdict, refusal)
            self._check_bounds(after_refusal=True)
            return Status.REFUSED, str(refusal)
        if verdict.duty is Duty.MUST_REFUSE:
            raise Failed(Kind.MISSING_REFUSAL, f"{op.name} was accepted, although {verdict.reason}")
        self.history = verdict.after
        if self._events is not None:
            self._events.append(Event(len(self.steps), op, before, verdict.after))
        if isinstance(op, Decode):
            self._check_logits(before, op, result)
        self.reached.update(reached(before, op, self.history, self._check_bounds()))
        return Status.ACCEPTED, ""

    def _check_refusal(self, op: Operation, verdict: Verdict, refusal: Refused) -> None:
        if verdict.reason is Reason.NO_ROOM:
            self.reached.add(State.FULL)
        if verdict.duty is not Duty.MUST_ACCEPT or (isinstance(refusal, CannotShift) and isinstance(op, Shift)):
            return
        if not any(rule.applies(self.history, op, verdict) for rule in self.capabilities.refusals):
            raise Failed(Kind.WRONG_REFUSAL, f"{op.name} must be accepted here, but was refused: {refusal}")

    def _check_bounds(self, *, after_refusal: bool = False) -> list[int]:
        """Returns the lowest position of each sequence."""
        bounds, when = _guarded(self._driver.bounds, len(self.history.seqs)), " after the refusal" * after_refusal
        for seq, (low, high) in enumerate(bounds):
            highest = self.history.seqs[seq].next_pos - 1
            answers = {"max": (high, highest, highest), "min": (low, *pos_min_range(self.history, seq))}
            for name, (got, first, last) in answers.items():
                if not first <= got <= last:
                    wanted = first if first == last else f"from {first} to {last}"
                    message = f"seq_pos_{name}({seq}) is {got}{when}, and should be {wanted}"
                    raise Failed(Kind.WRONG_BOUNDS, message, seq=seq, after_refusal=after_refusal)
        return [low for low, _ in bounds]

    def _check_logits(self, before: History, op: Decode, result: Any) -> None:
        expected = Expectation(self._oracle, before, op, self.history, self.capabilities.arithmetic)
        if not expected.has_shape(result):
            raise Failed(
                Kind.WRONG_SHAPE, f"the logits have the shape {np.shape(result)}, and should have {expected.shape}"
            )
        tally, wrong = expected.compare(result)
        self.tally += tally
        if wrong is None:
            return
        with contextlib.suppress(Failed):  # with nothing to compare, the failure stands
            tokens = [entry.record.token for entry in self.history.seqs[wrong.seq].entries]
            _guarded(require_same_arithmetic, self._target, self._case, tokens)
        explanation = ""
        if self._events is not None and isinstance(self._oracle, ExactOracle):
            explanation = expected.misplaced(wrong) or explain_row(self._oracle.model, self._events, wrong)
        where = f"sequence {wrong.seq} at position {wrong.entry.pos}"
        message = f"the logits of {where} are off by {wrong.error:.2g} (tolerance {wrong.tolerance:.2g})"
        raise Failed(Kind.WRONG_LOGITS, message, explanation=explanation, seq=wrong.seq, pos=wrong.entry.pos)

    def _needs_evicted(self, op: Operation, verdict: Verdict) -> bool:
        """Whether the edit brings back a token that, by `seq_pos_min`, is gone."""
        returning = oldest_returning(self.history, op, verdict.after)
        bounds = _guarded(self._driver.bounds, len(self.history.seqs)) if returning else []
        return any(not bounds or pos < bounds[seq][0] for seq, pos in returning.items())


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    """Only what the target raises is a failure. A fault of the harness must surface as one."""
    try:
        return call(*arguments)
    except (Refused, UsageError):
        raise
    except Exception as error:
        raise _raised(error) from None


def _raised(error: Exception) -> Failed:
    return Failed(Kind.EXCEPTION, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
