"""The simplest operations that bring one sequence, alone in a fresh context, to where a case has brought it.

A token depends only on what it saw when it was decoded. So copies, snapshots and rewinds need no replay, and all the
edits between two decodes come down to one removal or one move for each token.

A plain replay would repeat a faulty edit, and agree with it. So wherever the model allows, the route differs:
- where positions are relative, a shift of a whole sequence is left out, and a partial one moves the other part;
- a model without attention gets no edits at all;
- a model of one attention layer recomputes the surviving tokens where they now stand.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.image import Image
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import SeqAdd, SeqRm
from kvcheck.errors import Unsupported
from kvcheck.oracle import history
from kvcheck.oracle.contract import Duty, Ruling, judge
from kvcheck.oracle.history import Entry, History, Record
from kvengine.ext import MemorySpec

_CELLS = 256
MOST_FILLERS = 256


@dataclass(frozen=True)
class Route:
    earlier: tuple[Operation, ...] = ()
    held: tuple[Entry, ...] = ()
    """What those operations leave in the memory."""
    run: tuple[Entry, ...] = ()
    """The tokens of the last decode, which follows them."""

    @property
    def ops(self) -> tuple[Operation, ...]:
        return (*self.earlier, decode_of(self.run))

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.held + self.run

    def until(self, record: Record) -> "Route":
        """As if the last decode had ended with this token."""
        end = next(i for i in reversed(range(len(self.run))) if self.run[i].record is record) + 1
        return Route(self.earlier, self.held, self.run[:end])

    def then(self, edits: Sequence[Operation], past: Sequence[Entry], new: Sequence[Entry]) -> "Route":
        """`edits` turn the entries into `past`. Decodes of text with no edit or gap between them become one."""
        last, first = self.run[-1], new[0]
        if not edits and first.pos == last.pos + 1 and not has_patches((last, first)):
            return Route(self.earlier, self.held, (*self.run, *new))
        return Route((*self.ops, *edits), tuple(past), tuple(new))


class Planner:
    """For the self-replay oracle and for reproducers. It must be told of every decode, in order."""

    def __init__(
        self,
        case: Case,
        objection: Callable[[History, Operation, Ruling], str | None],
        is_relative: Callable[[], bool] = lambda: True,
    ) -> None:
        """`objection` is the target's. `is_relative` measures whether only distances count, where they may."""
        self._model, self._case = case.build_model(), case
        self._objection, self._is_relative = objection, is_relative
        self._planned: dict[Record, Route] = {}

    def plan(self, past: Sequence[Entry], new: Sequence[Entry]) -> tuple[Route, Sequence[Operation]]:
        """The route up to `new`, and the steps that lead there from the route of `past`, if it builds on that."""
        for route, steps in self._routes(past, new):
            if self.allows(route.held, [decode_of(route.run)]):
                self._planned.update(dict.fromkeys((entry.record for entry in new), route))
                return route, steps
        raise Unsupported("the target's rules allow no replay of this history")

    def route(self, record: Record) -> Route:
        """The route that ends with this token."""
        return self._planned[record].until(record)

    def allows(self, entries: Sequence[Entry], ops: Sequence[Operation]) -> bool:
        state = History(
            self._model, plain_options(self._case, ops, len(entries)), (history.Sequence(tuple(entries)),), {}
        )
        for op in ops:
            ruling = judge(state, op)
            if ruling.duty is Duty.MUST_REFUSE or self._objection(state, op, ruling):
                return False
            state = ruling.after
        return True

    def relative(self) -> bool:
        spec = self._model.memory_spec
        bounded = spec.n_positions < MemorySpec().n_positions or any(window.chunked for window in spec.windows)
        return not bounded and self._is_relative()

    def _routes(self, past: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Route, Sequence[Operation]]]:
        """The most independent first."""
        if not past:
            yield Route(run=moved(new, -new[0].pos) if new[0].pos and self.relative() else tuple(new)), ()
            return
        spec, before = self._model.memory_spec, self.route(past[-1].record)
        unedited = before.entries == tuple(past)
        if not unedited and len(spec.attention) == 1 and not spec.states and self.relative():
            yield from self._recomputed(moved(past, -past[0].pos), moved(new, -past[0].pos))
        if not spec.attention and (unedited or self.relative()):
            run = moved(new, before.run[-1].pos + 1 - new[0].pos)
            yield before.then((), (), run), (decode_of(run),)
        positions = dict(before.entries)
        offsets = [positions[record] - pos for record, pos in past]
        for offset in dict.fromkeys((max(offsets), offsets[-1], 0) if not unedited and self.relative() else (0,)):
            held, run = moved(past, offset), moved(new, offset)
            edits = _net_edits(before.entries, held)
            if self.allows(before.entries, edits):
                yield before.then(edits, held, run), (*edits, decode_of(run))

    def _recomputed(self, past: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Route, Sequence[Operation]]]:
        """The keys of a first layer depend on nothing but their own tokens."""
        is_plain = len({entry.pos for entry in past}) == len(past) and not has_patches(past)
        if is_plain and past[-1].pos < len(past) + MOST_FILLERS:
            filled = Route(run=_with_fillers(past))
            edits = _net_edits(filled.run, past)
            if self.allows((), filled.ops) and self.allows(filled.run, edits):
                yield filled.then(edits, past, new), ()


def plain_options(case: Case, ops: Sequence[Operation] = (), n_held: int = 0) -> ContextOptions:
    """A sequence gets no fewer cells than in the case, since LongRoPE may choose by that number."""
    n_cells = n_held + sum(len(op.feeds[0].tokens) for op in ops if isinstance(op, Decode))
    share = case.memory_options.n_ctx // (1 if case.memory_options.kv_unified else case.memory_options.n_seq_max)
    n_ctx = max(share, -(-n_cells // _CELLS) * _CELLS, _CELLS)
    needed = {"max_kv_size": case.memory_options.max_kv_size, **getattr(case.build_model(), "options", {})}
    return ContextOptions(n_ctx=n_ctx, n_seq_max=1, n_ubatch=512, swa_full=True, **needed)


def decode_of(run: Sequence[Entry]) -> Decode:
    places = [entry.record.place for entry in run if entry.record.place]
    feed = Feed((0,), tuple(entry.record.token for entry in run), run[0].pos)
    return Decode((feed,), image=Image.of(places) if places else None)


def has_patches(entries: Sequence[Entry]) -> bool:
    return any(entry.record.place for entry in entries)


def moved(entries: Sequence[Entry], delta: int) -> tuple[Entry, ...]:
    return tuple(Entry(record, pos + delta) for record, pos in entries)


def _net_edits(old: Sequence[Entry], new: Sequence[Entry]) -> list[Operation]:
    """Removals and shifts that turn `old` into `new`, which ends with the same token. Each key moves at most once."""
    wanted = dict(new)
    removals: list[Operation] = []
    shifts: list[SeqAdd] = []
    for delta, first, last in _spans(old, wanted):
        if delta is None:
            removals.append(SeqRm(0, first, last + 1))
        elif delta:
            shifts.append(SeqAdd(0, delta, first, last + 1))
    # In this order, nothing lands in a range that has yet to move.
    return [*removals, *(op for op in shifts if op.delta < 0), *(op for op in reversed(shifts) if op.delta > 0)]


def _spans(old: Sequence[Entry], wanted: dict[Record, int]) -> Iterator[tuple[int | None, int, int]]:
    """Each stretch of tokens that moves by one distance, or by None if it goes, with its first and last position."""
    for delta, group in itertools.groupby(old, lambda e: wanted[e.record] - e.pos if e.record in wanted else None):
        positions = [entry.pos for entry in group]
        yield delta, positions[0], positions[-1]


def _with_fillers(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    """With a throwaway token at each position that is missing, since a decode cannot skip any."""
    by_position = {entry.pos: entry for entry in entries}
    return tuple(by_position.get(pos) or Entry(Record(0, 0), pos) for pos in range(entries[0].pos, entries[-1].pos + 1))
