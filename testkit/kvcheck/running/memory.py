"""Running one case against a memory. Fuzzing, shrinking and replay all come through here."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Batching, Operation
from kvcheck.cases.ops import Relay, SeqAdd, SeqRm
from kvcheck.cases.outcome import Occasion, Outcome, Status, Tally
from kvcheck.checks.bounds import as_bounds
from kvcheck.checks.check import Call, Failed
from kvcheck.checks.logits import NEAR_TIE, WRONG_LOGITS, Logits
from kvcheck.checks.shape import as_floats
from kvcheck.errors import Unsupported
from kvcheck.explain.diagnosis import Event
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.choice import oracle_for
from kvcheck.oracle.contract import Reason, Ruling, judge, oldest_returning
from kvcheck.oracle.history import History
from kvcheck.oracle.onepass import OnePass
from kvcheck.oracle.replay_plan import plain_options
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.protocols.driver import Driver
from kvcheck.protocols.memory import Capabilities, Target
from kvcheck.running.allowance import Allowance
from kvcheck.running.guard import Watcher, aside, guarded
from kvcheck.running.influence import influences
from kvcheck.running.logits import Decoded, Expectation, expectations, tally_of
from kvcheck.running.replay_sessions import ReplaySessions
from kvcheck.running.second_look import SecondLook
from kvcheck.running.states import State, extremes, reached
from kvcheck.running.tampering import as_sent
from kvcheck.running.trial import Trial, WayIn, filler
from kvengine import CACHE_TYPES, Refused

PROBE_TOKENS = (1, 101)
"""Two, because one can happen to ignore the wrong key. Each is a decode of its own: the plainest there is."""
_MOST_WAITING = 2**17
"""Numbers in the logits that wait to be compared, counting those that a decode did not ask for."""
_CALIBRATION_TOKENS = 40


class _Waiting(NamedTuple):
    """A decode whose logits have not been compared yet, and how far the case had come by then."""

    decoded: Decoded
    n_steps: int
    n_ops: int
    reached: frozenset[str]


class MemoryTrial(Trial):
    """One session beside the history that it should have. A step that goes wrong raises `Failed`.

    With `explain`, that is at once. Otherwise logits may wait to be compared in bulk, and the steps that followed the
    wrong ones are then forgotten.
    """

    def __init__(self, target: Target, case: Case, *, explain: bool, watch: Watcher) -> None:
        super().__init__(target, case, explain=explain, watch=watch)
        self.history = History.empty(case.build_model(), case.memory_options)
        self.capabilities = target.capabilities(self.history.model, case.memory_options)
        self._reached: set[str] = set()
        self._allowance = Allowance(target, case, self.capabilities, watch)
        self._second_look = SecondLook(target, case, self.capabilities, watch)
        self._events: list[Event] = []
        """Kept only for an explanation."""
        self._waiting: list[_Waiting] = []
        self._n_waiting = 0
        self._cleanup = contextlib.ExitStack()

    def run(self, *, probe: bool = True) -> Outcome:
        failure = None
        try:
            self.open()
            try:
                for op in self.case.ops:
                    self.step(op)
                if probe:
                    self.probe()
            except (Failed, Unsupported):
                self._compare_waiting()  # wrong logits before it come first
                raise
            self._compare_waiting()
            self._look_again()
        except Failed as failed:
            failure = failed.failure
        except Unsupported as reason:
            return Outcome(tuple(self.steps), unsupported=str(reason))
        finally:
            try:
                self.close()
            except Failed as failed:
                failure = failure or replace(failed.failure, message=f"in close: {failed.failure.message}")
        return Outcome(tuple(self.steps), failure, self.tally, frozenset(self._reached), checks=self.occasions)

    def open(self) -> None:
        self._require_the_types()
        self._replayer = ReplaySessions(self.target, self.case, self.watch)
        self._cleanup.callback(self._replayer.close)
        self._oracle = oracle_for(self.case, self._replayer)
        with guarded():
            self.session = self.target.open(self.history.model, self.case.memory_options)
        self._driver = Driver(self.session, self.capabilities, functools.partial(self.target.open, self.history.model))
        self._cleanup.callback(self._driver.close)

    def _require_the_types(self) -> None:
        """A target would ignore a type that it has never heard of, and get its wide tolerance for nothing."""
        for name, value in self.case.memory_options.changed().items():
            is_unusual = name == "cache_type_v" or (name == "cache_type" and value not in CACHE_TYPES)
            if is_unusual and value not in self.capabilities.options.get(name, ()):
                raise Unsupported(f"the target has no {name}={value} for this model")

    def close(self) -> None:
        with guarded():
            self._cleanup.close()

    @property
    def shares_arithmetic(self) -> bool:
        return self.capabilities.shares_arithmetic

    @property
    def pins(self) -> Mapping[str, Any]:
        return self.capabilities.hparams

    def plain_case(self) -> Case:
        return self.case.aside((), plain_options(self.case))

    def reading(self, text: tuple[int, ...]) -> Decode:
        return Decode((Feed((0,), text),))

    def ways_in(self, plain: Case) -> Iterator[WayIn]:
        """The same tokens in one batch, one by one, and without a cache."""
        model = plain.build_model()
        batch = self.reading(filler(min(_CALIBRATION_TOKENS, model.memory_spec.n_positions), model.n_vocab))
        yield WayIn(self.target, replace(plain, ops=(batch,)))
        yield WayIn(self.target, replace(plain, ops=tuple(batch.unbatched(Batching.MULTI_TOKEN))))
        yield WayIn(_Cacheless(self.target), replace(plain, ops=(batch,)), is_cacheless=True)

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
        if not isinstance(self._oracle, OnePass) and self.history.model.memory_spec.attention:
            self._probe_shifts()
            self._probe_window()

    def _probe_window(self) -> None:
        def distance(one: tuple[int, ...], other: tuple[int, ...]) -> float:
            return float(relative_errors(self._replayer.last_row(other), self._replayer.last_row(one)).max())

        model = self.history.model
        empty = History.empty(model, plain_options(self.case))
        allowed = tolerance(empty, empty.seqs[0], self.capabilities.arithmetic)
        is_bounded = self.case.memory_options.max_kv_size is not None
        for measured in () if is_bounded else influences(model, distance, allowed, model.memory_spec.n_positions):
            for check in self.checks:
                check.on_influence(measured)

    def _probe_shifts(self) -> None:
        """Self-replay may have shifted too, and so shared a fault of every shift. This shift it leaves out."""
        for seq in [seq for seq, sequence in enumerate(self.history.seqs) if sequence.n_shifts]:
            if self._replayer.planner.relative() and self.step(SeqAdd(seq, 1), probe=True):
                self._probe(seq)

    def _probe(self, seq: int) -> bool:
        first, second = (Decode((Feed((seq,), (token % self.history.model.n_vocab,)),)) for token in PROBE_TOKENS)
        accepted = self.step(first, probe=True)
        if accepted:
            self.step(second, probe=True)
        return accepted

    def step(self, op: Operation, *, probe: bool = False) -> bool:
        """Whether the target accepted the operation."""
        self.begin(op, probe=probe)
        self.end(*self._try(op))
        return self.steps[-1].status is Status.ACCEPTED

    def _try(self, op: Operation) -> tuple[Status, str]:
        before = self.history
        if lack := self._driver.cannot_send(before, op):
            return Status.NOT_SENT, lack
        ruling = judge(before, op)
        if objection := self._objection(op, ruling):
            return Status.NOT_SENT, objection
        self.tally += Tally(n_ops=1)
        sent = op if self.steps[-1].probe else as_sent(self.case.control, op)
        result, refusal = None, None
        try:
            with guarded(Refused):
                result = self._driver.send(before, sent) if sent else None
        except Refused as error:
            refusal = error
        except Unsupported as reason:
            if not isinstance(op, Relay):
                raise
            return Status.NOT_SENT, str(reason)  # the other context cannot be made
        if sent:
            self._second_look.sent(len(self.steps), before, sent)
        self._take(
            Call(before=before, op=op, ruling=ruling, capabilities=self.capabilities, refusal=refusal, result=result)
        )
        return (Status.ACCEPTED, "") if refusal is None else (Status.REFUSED, str(refusal))

    def _objection(self, op: Operation, ruling: Ruling) -> str | None:
        objection = self.capabilities.objection(self.history, op, ruling, strict=self.case.strict)
        if (
            not objection
            and self.capabilities.asks_pos_min
            and not self.case.strict
            and self._needs_evicted(op, ruling)
        ):
            return "seq_pos_min says that a token which this brings back into view is gone"
        return objection

    def _take(self, call: Call) -> None:
        """Show the checks all that came of a call, and bring the history up to date."""
        is_refused = call.refusal is not None
        if is_refused and call.ruling.reason is Reason.NO_ROOM:
            self._reached.add(State.FULL)
        for check in self.checks:
            check.on_call(call)
        bounds = self._bounds()
        if not is_refused:
            self.history = call.ruling.after
            self._reached.update(reached(call.before, call.op, self.history, [low for low, _ in bounds]))
            if self.explain:
                self._events.append(Event(len(self.steps), call.op, call.before, self.history))
            if isinstance(call.op, Decode):
                rows = as_floats(call.result).reshape(-1, self.history.model.n_vocab)
                self._compare_soon(Decoded(call.before, call.op, self.history, rows))
        for check in self.checks:
            check.on_bounds(self.history, bounds, after_refusal=is_refused)

    def _bounds(self) -> list[tuple[int, int]]:
        with guarded():
            return as_bounds(self._driver.bounds(len(self.history.seqs)))

    def _compare_soon(self, decoded: Decoded) -> None:
        self._waiting.append(_Waiting(decoded, len(self.steps), self.tally.n_ops, frozenset(self._reached)))
        self._n_waiting += sum(len(feed.tokens) for feed in decoded.op.feeds) * self.history.model.n_vocab
        if self._n_waiting > _MOST_WAITING or self.explain or not isinstance(self._oracle, OnePass):
            self._compare_waiting()

    def _compare_waiting(self) -> None:
        waiting, self._waiting, self._n_waiting = self._waiting, [], 0
        if not waiting:
            return
        with aside(self.watch):
            expected = expectations(self._oracle, self._allowance, [each.decoded for each in waiting])
            for expectation, each in zip(expected, waiting, strict=True):
                self._compare(expectation, each)

    def _compare(self, expectation: Expectation, waiting: _Waiting) -> None:
        decoded, n_steps = waiting.decoded, waiting.n_steps
        if self.case.control and as_sent(self.case.control, decoded.op) != decoded.op:
            self._second_look.decoded(n_steps, decoded, ())
            return  # its own rows would be wrong with no cache at all
        rows = expectation.compare(decoded.got, self.case.leniency)
        self._second_look.decoded(n_steps, decoded, rows)
        tally = tally_of([row.distance for row in rows])
        self.tally += (
            replace(tally, extremes=extremes(decoded.op, decoded.after, n_steps)) if tally.n_decodes else tally
        )
        try:
            for check in self.checks:
                check.on_rows(rows)
        except Failed as failed:
            self._end_at(n_steps)
            self.tally, self._reached = replace(self.tally, n_ops=waiting.n_ops), set(waiting.reached)
            if self.explain and failed.failure.kind is WRONG_LOGITS and isinstance(self._oracle, OnePass):
                cause, explanation = expectation.explain(self._oracle.model, self._events, rows, decoded.got)
                failed.failure = replace(failed.failure, cause=cause, explanation=explanation)
            raise

    def _look_again(self) -> None:
        for n_steps, row, was_near_tie in self._second_look.rows():
            if was_near_tie and not row.distance.obstacle:
                self.tally += Tally(n_near_ties=-1)
                self.occasions.update({Occasion(Logits.name, NEAR_TIE): -1, Occasion(Logits.name): 1})
            try:
                for check in self.checks:
                    check.on_second_look(row)
            except Failed:
                self._end_at(n_steps)
                raise

    def _end_at(self, n_steps: int) -> None:
        """That step has failed, and those after it are forgotten."""
        self.steps[n_steps - 1 :] = [replace(self.steps[n_steps - 1], status=Status.FAILED)]

    def _needs_evicted(self, op: Operation, ruling: Ruling) -> bool:
        """Whether the edit brings back a token that, by `seq_pos_min`, is gone."""
        returning = oldest_returning(self.history, op, ruling.after)
        bounds = self._bounds() if returning else []
        return any(not bounds or pos < bounds[seq][0] for seq, pos in returning.items())


class _Cacheless:
    """A target whose one decode is a call of another's `forward`."""

    def __init__(self, target: Target) -> None:
        self.name, self._target = target.name, target

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        return Capabilities(ops=("decode",), arithmetic=self._target.capabilities(model, options).arithmetic)

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        session = self._target.open(model, options)
        close = getattr(session, "close", lambda: None)
        if not hasattr(session, "forward"):
            close()
            raise Unsupported("the session has no forward")
        return SimpleNamespace(decode=lambda batch: session.forward(batch.tokens), close=close)
