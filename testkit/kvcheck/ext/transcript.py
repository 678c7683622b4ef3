"""What a reproducer at the memory level does and asserts, in whatever language it is written."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Kind, Outcome, Status, Step
from kvcheck.checks.bounds import WRONG_BOUNDS, right_bounds
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.contract import Duty, judge
from kvcheck.oracle.history import Entry, History, Record, additions, distinct_additions
from kvcheck.oracle.own_routes import rounding_alike
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.replay_plan import Planner, Route, plain_options
from kvcheck.oracle.tolerance import tolerance
from kvcheck.protocols.memory import Target
from kvcheck.protocols.setup import suited
from kvengine.ext import HostArray


class Sent(NamedTuple):
    before: History
    op: Operation
    is_accepted: bool
    """Whether it should be."""


@dataclass(frozen=True, kw_only=True)
class RightRow:
    """A row of the last decode, and two ways to know what it should be."""

    index: int
    seq: int
    pos: int
    tolerance: float
    route: Route
    """The simplest operations that give the same row, as their last, in a fresh context."""
    route_options: ContextOptions
    exact: HostArray | None
    """The oracle's logits, if that judged."""


class Transcript:
    """If the outcome has no failure, the last step is asserted in every way, and the program passes."""

    def __init__(self, target: Target, case: Case, outcome: Outcome) -> None:
        self.case, self.failure = suited(case, target), outcome.failure
        self.sent: list[Sent] = []
        self._history = History.empty(self.case.build_model(), case.memory_options)
        self._capabilities = target.capabilities(self._history.model, case.memory_options)
        self._by_own_route = bool(self.failure and self.failure.by_own_route)
        objection = functools.partial(self._capabilities.objection, strict=case.strict)
        self._planner = Planner(self.case, objection, is_relative=lambda: not self._by_own_route)
        self._model = exact_model(self.case) if outcome.other_arithmetic is None and not self._by_own_route else None
        self._exact: dict[Record, HostArray] = {}
        for step in outcome.sent:
            self._take(step)

    def bounds(self) -> dict[int, dict[str, tuple[int, int]]]:
        """For each sequence that the case names, if they are to be asserted: see `right_bounds`."""
        seqs = {seq for each in self.sent for seq in each.op.ids()} & set(range(len(self._history.seqs)))
        return {seq: right_bounds(self._history, seq) for seq in sorted(seqs) if self._asserts(WRONG_BOUNDS)}

    def row(self) -> RightRow | None:
        """The one that was wrong, or else the last; if logits are to be asserted."""
        rows = self._last_rows() if self._asserts(WRONG_LOGITS) else []
        if not rows:
            return None
        failure = self.failure
        wrong = failure and (failure.seq, failure.pos, failure.patch)
        named = [(index, seq, entry) for index, seq, entry in rows if (seq, entry.pos, entry.record.place) == wrong]
        index, seq, entry = (named or rows)[-1]
        usual = tolerance(self._history, self._history.seqs[seq], self._capabilities.arithmetic)
        route = self._planner.route(entry.record)
        options = (rounding_alike if self._by_own_route else plain_options)(self.case, route.ops)
        return RightRow(
            index=index,
            seq=seq,
            pos=entry.pos,
            tolerance=failure.allowed if failure and failure.allowed else usual,
            route=route,
            route_options=replace(options, split_mode=self.case.memory_options.split_mode),  # the model is the same
            exact=self._exact.get(entry.record),
        )

    def _asserts(self, kind: Kind) -> bool:
        return self.failure is None or self.failure.kind is kind

    def _take(self, step: Step) -> None:
        before, op, ruling = self._history, step.op, judge(self._history, step.op)
        failed_after_refusal = step.status is Status.FAILED and self.failure and self.failure.after_refusal
        is_refused = step.status is Status.REFUSED or failed_after_refusal or ruling.duty is Duty.MUST_REFUSE
        self.sent.append(Sent(before, op, is_accepted=not is_refused))
        if is_refused:
            return
        self._history = ruling.after
        for past, new in distinct_additions(before, op, ruling.after) if isinstance(op, Decode) else ():
            self._planner.plan(past, new)
            if self._model:
                logits = reference_logits(self._model, past, new)
                self._exact.update(zip((entry.record for entry in new), logits, strict=True))

    def _last_rows(self) -> list[tuple[int, int, Entry]]:
        """Each with its sequence and token."""
        if not self.sent or not self.sent[-1].is_accepted:
            return []
        before, op, _ = self.sent[-1]
        if not isinstance(op, Decode):
            return []
        added = {(feed, seq): new for feed, seq, _, new in additions(before, op, self._history)}
        wanted = [(index, feed, j) for index, (feed, j) in enumerate(op.order()) if op.wants_logits(feed, j)]
        return [(index, seq, added[feed, seq][j]) for index, feed, j in wanted for seq in op.feeds[feed].seqs]
