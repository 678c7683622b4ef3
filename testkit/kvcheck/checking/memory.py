"""Running one case against a target, and judging every step. Fuzzing, shrinking and replay all come through here."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Relay, SeqAdd, SeqRm, Shift
from kvcheck.cases.outcome import Cause, Kind, Outcome, Status, Step, Tally
from kvcheck.checking.allowance import Allowance
from kvcheck.checking.calibration import other_arithmetic
from kvcheck.checking.guard import Failed, Watcher, aside, guarded
from kvcheck.checking.logits import Decoded, Expectation, as_rows, expectations
from kvcheck.checking.replay_sessions import ReplaySessions
from kvcheck.checking.states import State, extremes, reached
from kvcheck.errors import Unsupported
from kvcheck.explain.diagnosis import Event, WrongRow, explain_row
from kvcheck.oracle.choice import ExactOracle, oracle_for
from kvcheck.oracle.contract import Duty, Reason, Verdict, judge, oldest_returning, pos_min_range
from kvcheck.oracle.history import History
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import CannotShift, Target
from kvengine import Refused

PROBE_TOKENS = (1, 101)
"""Two, because one can happen to ignore the wrong key. Each is a decode of its own: the plainest there is."""
_MOST_WAITING = 2**17
"""Numbers in the logits that wait to be compared, counting those that a decode did not ask for."""


def run_memory_case(target: Target, case: Case, explain: bool, watch: Watcher) -> Outcome:
    """Run the case's operations in this process, then probe every live sequence."""
    check = MemoryCheck(target, case, explain, watch)
    outcome = check.run()
    if (
        outcome.failure
        and outcome.failure.kind is Kind.WRONG_LOGITS
        and (causes := check.other_arithmetic()) is not None
    ):
        again = MemoryCheck(target, dataclasses.replace(case, self_replay=True), explain, watch)
        return dataclasses.replace(again.run(), other_arithmetic=causes)
    return outcome


def _run_aside(watch: Watcher, target: Target, case: Case) -> Outcome:
    with aside(watch, case):
        return MemoryCheck(target, case, explain=True).run(probe=False)


class MemoryCheck:
    """One session beside the history that it should have. A step that goes wrong raises `Failed`.

    With `explain`, that is at once. Otherwise logits may wait to be compared in bulk, and the steps that followed the
    wrong ones are then forgotten.
    """

    def __init__(self, target: Target, case: Case, explain: bool, watch: Watcher = lambda event: None) -> None:
        self.history = History.empty(case.build_model(), case.context)
        self.capabilities = target.capabilities(self.history.model, case.context)
        self.steps: list[Step] = []
        self.tally = Tally()
        self._reached: set[str] = set()
        self._target, self._case, self._watch = target, case, watch
        self._allowance = Allowance(target, case, self.capabilities, watch)
        self._events: list[Event] | None = [] if explain else None
        self._waiting: list[tuple[Decoded, int, int, frozenset[str]]] = []
        """Each with the numbers of steps and of operations sent, and the states reached, up to it."""
        self._n_waiting = 0
        self._cleanup = contextlib.ExitStack()

    def run(self, *, probe: bool = True) -> Outcome:
        failure = None
        try:
            self.open()
            try:
                for op in self._case.ops:
                    self.step(op)
                if probe:
                    self.probe()
            except (Failed, Unsupported):
                self._compare_waiting()  # wrong logits before it come first
                raise
            self._compare_waiting()
        except Failed as failed:
            failure = failed.failure
        except Unsupported as reason:
            return Outcome(tuple(self.steps), unsupported=str(reason))
        finally:
            try:
                self.close()
            except Failed as failed:
                failure = failure or dataclasses.replace(failed.failure, message=f"in close: {failed.failure.message}")
        return Outcome(tuple(self.steps), failure, self.tally, frozenset(self._reached))

    def open(self) -> None:
        self._replayer = ReplaySessions(self._target, self._case, self._watch)
        self._cleanup.callback(self._replayer.close)
        self._oracle = oracle_for(self._case, self._replayer)
        with guarded():
            self.session = self._target.open(self.history.model, self._case.context)
        self._driver = Driver(self.session, self.capabilities, functools.partial(self._target.open, self.history.model))
        self._cleanup.callback(self._driver.close)

    def close(self) -> None:
        with guarded():
            self._cleanup.close()

    def other_arithmetic(self) -> tuple[str, ...] | None:
        """After wrong logits: see `calibration.other_arithmetic`."""
        if self.capabilities.shares_arithmetic or not isinstance(self._oracle, ExactOracle):
            return None
        with aside(self._watch):
            return other_arithmetic(self._target, self._case, functools.partial(_run_aside, self._watch))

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
        if not isinstance(self._oracle, ExactOracle) and self.history.model.memory_spec.attention:
            self._probe_shifts()

    def _probe_shifts(self) -> None:
        """Self-replay may have shifted too, and so shared a fault of every shift. This shift it leaves out."""
        for seq in [seq for seq, sequence in enumerate(self.history.seqs) if sequence.n_shifts]:
            if self._replayer.planner.relative() and self.step(SeqAdd(seq, 1), probe=True):
                self._probe(seq)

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
        if lack := self._driver.cannot_send(before, op):
            return Status.NOT_SENT, lack
        verdict = judge(before, op)
        if objection := self.capabilities.objection(before, op, verdict, strict=self._case.strict):
            return Status.NOT_SENT, objection
        if self.capabilities.asks_pos_min and not self._case.strict and self._needs_evicted(op, verdict):
            return Status.NOT_SENT, "seq_pos_min says that a token which this brings back into view is gone"
        self.tally += Tally(n_ops=1)
        try:
            with guarded(Refused):
                result = self._driver.send(before, op)
        except Unsupported as reason:
            if not isinstance(op, Relay):
                raise
            return Status.NOT_SENT, str(reason)  # the other context cannot be made
        except Refused as refusal:
            self._check_refusal(op, verdict, refusal)
            self._check_bounds(self._bounds(), after_refusal=True)
            return Status.REFUSED, str(refusal)
        if verdict.duty is Duty.MUST_REFUSE:
            raise Failed(Kind.MISSING_REFUSAL, f"{op.name} was accepted, although {verdict.reason}")
        self.history, bounds = verdict.after, self._bounds()
        self._reached.update(reached(before, op, self.history, [low for low, _ in bounds]))
        if self._events is not None:
            self._events.append(Event(len(self.steps), op, before, verdict.after))
        if isinstance(op, Decode):
            self._check_logits(before, op, result)
        self._check_bounds(bounds)
        return Status.ACCEPTED, ""

    def _check_refusal(self, op: Operation, verdict: Verdict, refusal: Refused) -> None:
        if verdict.reason is Reason.NO_ROOM:
            self._reached.add(State.FULL)
        promised = any(rule.applies(self.history, op, verdict) for rule in self.capabilities.promises)
        is_due = verdict.duty is Duty.MUST_ACCEPT or (promised and verdict.duty is Duty.MAY_REFUSE)
        if not is_due or (isinstance(refusal, CannotShift) and isinstance(op, Shift)):
            return
        if not any(rule.applies(self.history, op, verdict) for rule in self.capabilities.refusals):
            raise Failed(Kind.WRONG_REFUSAL, f"{op.name} must be accepted here, but was refused: {refusal}")

    def _bounds(self) -> list[tuple[int, int]]:
        with guarded():
            answers = self._driver.bounds(len(self.history.seqs))
        try:
            return [(operator.index(low), operator.index(high)) for low, high in answers]
        except (TypeError, ValueError):
            raise Failed(Kind.WRONG_BOUNDS, f"bounds should return two whole numbers, not {answers[0]!r:.80}") from None

    def _check_bounds(self, bounds: Sequence[tuple[int, int]], *, after_refusal: bool = False) -> None:
        when = " after the refusal" * after_refusal
        for seq, (low, high) in enumerate(bounds):
            highest = self.history.seqs[seq].next_pos - 1
            if low == high == highest == -1:
                continue
            answers = {"max": (high, highest, highest), "min": (low, *pos_min_range(self.history, seq))}
            for name, (got, first, last) in answers.items():
                if not first <= got <= last:
                    wanted = first if first == last else f"from {first} to {last}"
                    message = f"seq_pos_{name}({seq}) is {got}{when}, and should be {wanted}"
                    raise Failed(Kind.WRONG_BOUNDS, message, seq=seq, after_refusal=after_refusal)

    def _check_logits(self, before: History, op: Decode, result: Any) -> None:
        decoded = Decoded(before, op, self.history, as_rows(result, op, before.model.n_vocab))
        self._waiting.append((decoded, len(self.steps), self.tally.n_ops, frozenset(self._reached)))
        self._n_waiting += sum(len(feed.tokens) for feed in op.feeds) * before.model.n_vocab
        if self._n_waiting > _MOST_WAITING or self._events is not None or not isinstance(self._oracle, ExactOracle):
            self._compare_waiting()

    def _compare_waiting(self) -> None:
        waiting, self._waiting, self._n_waiting = self._waiting, [], 0
        if not waiting:
            return
        with aside(self._watch):
            expected = expectations(self._oracle, self._allowance, [decoded for decoded, *_ in waiting])
            for expectation, (decoded, n_steps, n_ops, states) in zip(expected, waiting, strict=True):
                tally, wrong = expectation.compare(decoded.got)
                far = extremes(decoded.op, decoded.after, n_steps) if tally.n_decodes else tally.extremes
                self.tally += dataclasses.replace(tally, extremes=far)
                if wrong is not None:
                    self.steps[n_steps - 1 :] = [dataclasses.replace(self.steps[n_steps - 1], status=Status.FAILED)]
                    self.tally, self._reached = dataclasses.replace(self.tally, n_ops=n_ops), set(states)
                    raise self._wrong_logits(expectation, wrong)

    def _wrong_logits(self, expected: Expectation, wrong: WrongRow) -> Failed:
        cause, explanation = None, ""
        if self._events is not None and isinstance(self._oracle, ExactOracle):
            misplaced = expected.misplaced(wrong)
            cause, explanation = (
                (Cause.WRONG_ROW, misplaced) if misplaced else explain_row(self._oracle.model, self._events, wrong)
            )
        patch = wrong.entry.record.place
        where = f"sequence {wrong.seq} at position {wrong.entry.pos}" + f", patch {patch}," * bool(patch)
        message = f"the logits of {where} are off by {wrong.error:.2g} (tolerance {wrong.tolerance:.2g})"
        row: dict[str, Any] = {
            "seq": wrong.seq,
            "pos": wrong.entry.pos,
            "patch": patch,
            "error": wrong.error,
            "allowed": wrong.tolerance,
        }
        return Failed(Kind.WRONG_LOGITS, message, explanation=explanation, cause=cause, **row)

    def _needs_evicted(self, op: Operation, verdict: Verdict) -> bool:
        """Whether the edit brings back a token that, by `seq_pos_min`, is gone."""
        returning = oldest_returning(self.history, op, verdict.after)
        bounds = self._bounds() if returning else []
        return any(not bounds or pos < bounds[seq][0] for seq, pos in returning.items())
