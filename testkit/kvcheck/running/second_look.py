"""Judging again the rows that rounding hides from the oracle: against the target itself, by each row's own route.

A copy, a restore or a rewind should change no bit. But a batch of another size may change the last bit of a key, and
now and then that tips it into the next step of a coarse type, or changes a choice of keys. Such a chance hangs on the
very numbers, and a fault does not. So a row that differs is wrong only if it does so with other tokens too, every
time, and by far more than its route differs from itself in other batches.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvcheck.cases.cache_types import FINE
from kvcheck.cases.case import Case
from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.checks.check import ComparedRow, Distance, Failed
from kvcheck.checks.logits import NEAR_TIE
from kvcheck.checks.shape import as_floats
from kvcheck.errors import Unsupported
from kvcheck.oracle.contract import Duty, judge
from kvcheck.oracle.history import History, Record, distinct_additions
from kvcheck.oracle.onepass import Piece
from kvcheck.oracle.own_routes import Leg, OwnRoutes, alone, in_company
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.protocols.driver import Driver
from kvcheck.protocols.memory import Capabilities, Target
from kvcheck.running.guard import Watcher, aside, guarded
from kvcheck.running.logits import Decoded
from kvengine import Refused
from kvengine.ext import HostArray

N_RETELLINGS = 5
OVER_SPREAD = 3
_EXACT_TIE = 1e-12
_SHIFTED = Distance(obstacle="several shifts in a row may each have rounded the keys")
_NO_ROUTE = Distance(obstacle="the target cannot take the row's own route")
_NOISY = Distance(obstacle="the row's own route rounds differently from one batch to another")

Rows = dict[Record, HostArray]


class Looked(NamedTuple):
    n_steps: int
    """How many steps the case had taken by the end of the row's decode."""
    row: ComparedRow
    was_near_tie: bool


@dataclass(frozen=True)
class _Due:
    """A row that is to be judged again."""

    n_steps: int
    index: int
    """Among the rows of its decode."""
    first: ComparedRow
    got: HostArray
    allowed: float
    n_shifts: int


class SecondLook:
    """Told of all that a case sends and gets. It does nothing until it is asked for its `rows`."""

    def __init__(self, target: Target, case: Case, capabilities: Capabilities, watch: Watcher) -> None:
        self._target, self._case, self._capabilities, self._watch = target, case, capabilities, watch
        self._model, self._options = case.build_model(), case.memory_options
        self._is_coarse = self._options.coarsest_type not in FINE and bool(self._model.memory_spec.attention)
        self._sent: dict[int, tuple[History, Operation]] = {}
        """By the number of the step."""
        self._pieces: list[Piece] = []
        self._due: dict[Record, _Due] = {}
        self._distances: dict[Record, Distance] = {}

    def sent(self, n_steps: int, before: History, op: Operation) -> None:
        self._sent[n_steps] = before, op

    def decoded(self, n_steps: int, decoded: Decoded, rows: Sequence[ComparedRow]) -> None:
        """`rows` is how the oracle has judged it."""
        if not self._capabilities.arithmetic.rounds_alone:
            return
        self._pieces += distinct_additions(decoded.before, decoded.op, decoded.after)
        # An exact tie may be broken by the order of the cells, whatever the tokens.
        due = [
            (index, row)
            for index, row in enumerate(rows)
            if (self._is_coarse or row.distance.obstacle == NEAR_TIE) and row.entry.record.margin > _EXACT_TIE
        ]
        if not due:
            return
        as_f16 = replace(decoded.after, options=replace(self._options, cache_type="f16", cache_type_v=None))
        allowed = functools.cache(lambda seq: tolerance(as_f16, as_f16.seqs[seq], self._capabilities.arithmetic))
        for index, row in due:
            n_shifts = as_f16.seqs[row.seq].n_shifts
            self._due[row.entry.record] = _Due(n_steps, index, row, decoded.got[index], allowed(row.seq), n_shifts)

    def rows(self) -> Iterator[Looked]:
        """In the order of the case."""
        if not self._due:
            return
        with aside(self._watch):
            self._routes = OwnRoutes(self._case, self._pieces, self._capabilities.objection)
            self._distances = {record: _SHIFTED for record in self._due if self._rounds_more_often(record)}
            self._judge([record for record in self._due if record not in self._distances])
        for record, due in self._due.items():
            row = due.first._replace(distance=self._distances[record].eased(self._case.leniency))
            yield Looked(due.n_steps, row, was_near_tie=due.first.distance.obstacle == NEAR_TIE)

    def _rounds_more_often(self, record: Record) -> bool:
        """Than on its route, which makes one shift of all that come between two of its decodes."""
        return self._options.cache_type != "f32" and self._due[record].n_shifts > self._routes.n_shifts(record)

    def _judge(self, records: Collection[Record]) -> None:
        """The first telling has the case's own tokens. Each further one is of the rows that have always differed."""
        errors: dict[Record, list[float]] = {record: [] for record in records}
        spreads = dict.fromkeys(records, 0.0)
        for telling in range(N_RETELLINGS + 1):
            got = self._retold(errors, telling) if telling else {each: self._due[each].got for each in errors}
            wanted = self._by_own_routes(errors, telling)
            for record in [*errors]:
                if record not in got or record not in wanted:
                    self._settle(record, _NO_ROUTE, errors)
                    continue
                errors[record].append(error := float(relative_errors(got[record], wanted[record])))
                if error <= self._due[record].allowed:
                    self._settle(record, Distance(error, self._due[record].allowed), errors)
            for record, spread in self._spreads(errors, wanted, telling).items():
                spreads[record] = max(spreads[record], spread)
                if np.median(errors[record]) <= OVER_SPREAD * spreads[record]:
                    self._settle(record, _NOISY, errors)
            if not errors:
                return
        for record, (error, *_) in errors.items():
            allowed = max(self._due[record].allowed, OVER_SPREAD * spreads[record])
            self._distances[record] = Distance(error, allowed) if error > allowed else _NOISY

    def _settle(self, record: Record, distance: Distance, open_rows: dict[Record, list[float]]) -> None:
        self._distances[record] = distance
        del open_rows[record]

    def _by_own_routes(self, records: Collection[Record], telling: int) -> Rows:
        rows: Rows = {}
        for legs in self._fewest_routes(records):
            rows |= self._walk(alone(self._case, legs), legs, telling)
        return rows

    def _spreads(self, records: Collection[Record], wanted: Rows, telling: int) -> dict[Record, float]:
        """How far other batches move each row, or any that comes before it on its route."""
        spreads = dict.fromkeys(records, np.inf)
        for legs in self._fewest_routes(records):
            most = 0.0
            for record, row in self._walk(in_company(self._case, legs), legs, telling).items():
                most = max(most, float(relative_errors(row, wanted[record])))
                if record in spreads:
                    spreads[record] = most
        return spreads

    def _fewest_routes(self, records: Collection[Record]) -> Iterator[list[Leg]]:
        """The route of a late token passes through many earlier ones."""
        covered: set[Record] = set()
        for record in reversed([*records]):
            if record not in covered and (legs := self._routes.to(record)):
                covered.update(entry.record for leg in legs for entry in leg.run)
                yield legs

    def _walk(self, route: Case, legs: Sequence[Leg], telling: int) -> Rows:
        """The rows of sequence 0. There are none if the route fails, as that proves nothing about the case."""
        history, rows = History.empty(self._model, route.memory_options), []
        with contextlib.suppress(Failed, Unsupported), self._session(route) as driver:
            for op in route.ops:
                ruling = judge(history, op)
                if ruling.duty is Duty.MUST_REFUSE or self._capabilities.objection(history, op, ruling):
                    return {}
                result = self._send(driver, history, op, telling)
                if isinstance(op, Decode):
                    rows += [row for (i, _), row in zip(op.order(), result, strict=True) if op.feeds[i].seqs == (0,)]
                history = ruling.after
            records = [entry.record for leg in legs for entry in leg.run]
            return dict(zip(records, rows, strict=True)) if np.isfinite(rows).all() else {}
        return {}

    def _retold(self, records: Collection[Record], telling: int) -> Rows:
        """The case once more, with other tokens."""
        results, last = {}, max(self._due[record].n_steps for record in records)
        steps = {n: each for n, each in self._sent.items() if n <= last}
        case = self._case.aside([op for _, op in steps.values()], self._options)
        with contextlib.suppress(Failed, Unsupported), self._session(case) as driver:
            for n, (before, op) in steps.items():
                with contextlib.suppress(Refused):
                    results[n] = self._send(driver, before, op, telling)
        dues = {record: self._due[record] for record in records}
        return {record: results[due.n_steps][due.index] for record, due in dues.items() if due.n_steps in results}

    @contextlib.contextmanager
    def _session(self, case: Case) -> Iterator[Driver]:
        opener = functools.partial(self._target.open, self._model)
        with (
            aside(self._watch, case),
            guarded(),
            contextlib.closing(Driver(opener(case.memory_options), self._capabilities, opener)) as driver,
        ):
            yield driver

    def _send(self, driver: Driver, before: History, op: Operation, telling: int) -> HostArray:
        n_vocab = self._model.n_vocab

        def retold(token: int) -> int:
            return (token + 41 * telling) % n_vocab if 0 <= token < n_vocab else token

        if isinstance(op, Decode):
            op = replace(op, feeds=tuple(feed._replace(tokens=(*map(retold, feed.tokens),)) for feed in op.feeds))
        return as_floats(driver.send(before, op)).reshape(-1, n_vocab)
