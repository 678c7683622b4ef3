"""The self-replay oracle: it asks other sessions of the target, by a route that shares little with the case's own.

A plain replay would repeat a faulty edit, and agree with it. So wherever the model allows, the script differs:
- where positions are relative, a shift of a whole sequence is left out, and a partial one moves the other part;
- a model without attention gets no edits at all;
- a model of one attention layer recomputes the surviving tokens where they now stand.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.ops import Decode, Op
from kvcheck.errors import Unsupported, UsageError
from kvcheck.oracle import history
from kvcheck.oracle.contract import Duty, judge
from kvcheck.oracle.history import Entry, History, Record
from kvcheck.oracle.replay_script import Script, decode_of, moved, net_edits, with_fillers
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import Target
from kvengine.ext import HostArray, MemorySpec

_SHORT = 96
"""A history of one decode up to this long is computed afresh. Others continue a session, so the cost stays linear."""
_CELLS = 256
_FAR = 2039
"""A position that cases hardly reach. It is prime, so that it starts no block of any size."""


class SelfReplayOracle:
    def __init__(self, target: Target, case: Case) -> None:
        self._target = target
        self._model = case.build_model()
        self._context = case.context
        self._capabilities = target.capabilities(self._model, self._options(1))
        self._scripts: dict[Record, Script] = {}
        self._sessions: dict[Record, tuple[Driver, ContextOptions]] = {}
        """By the token that each decoded last."""
        self._last: tuple[Record, HostArray] | None = None
        self._cleanup = contextlib.ExitStack()

    def edited(self, before: History, op: Op) -> None:
        """Only the net effect of edits is replayed, and the next decode shows it."""

    def logits(self, seq: int, past: Sequence[Entry], new: Sequence[Entry]) -> HostArray:
        if self._last is None or self._last[0] is not new[-1].record:  # sequences that share tokens share records
            with _as_reference():
                script, steps = self._plan(past, new)
                rows = self._compute(script, past[-1].record if past else None, steps)
            self._scripts.update(dict.fromkeys((entry.record for entry in new), script))
            self._last = new[-1].record, rows[-len(new) :]
        return self._last[1]

    def close(self) -> None:
        self._cleanup.close()
        while self._sessions:
            self._sessions.popitem()[1][0].close()

    def _plan(self, past: Sequence[Entry], new: Sequence[Entry]) -> tuple[Script, Sequence[Op]]:
        """The script up to `new`, and the steps that lead there from the script of `past`, if it builds on that."""
        for script, steps in self._routes(past, new):
            if self._allowed(script.held, [decode_of(script.run)]):
                return script, steps
        raise Unsupported("the target's rules allow no replay of this history")

    def _routes(self, past: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Script, Sequence[Op]]]:
        """The most independent first."""
        if not past:
            yield Script(run=moved(new, -new[0].pos) if new[0].pos and self._relative else tuple(new)), ()
            return
        spec, before = self._model.memory_spec, self._scripts[past[-1].record].until(past[-1].record)
        unedited = before.entries == tuple(past)
        if not unedited and len(spec.attention) == 1 and not spec.states and self._relative:
            yield from self._recomputed(moved(past, -past[0].pos), moved(new, -past[0].pos))
        if not spec.attention and (unedited or self._relative):
            run = moved(new, before.run[-1].pos + 1 - new[0].pos)
            yield before.then((), (), run), (decode_of(run),)
        positions = dict(before.entries)
        offsets = [positions[record] - pos for record, pos in past]
        for offset in dict.fromkeys((max(offsets), offsets[-1], 0) if not unedited and self._relative else (0,)):
            held, run = moved(past, offset), moved(new, offset)
            edits = net_edits(before.entries, held)
            if self._allowed(before.entries, edits):
                yield before.then(edits, held, run), (*edits, decode_of(run))

    def _recomputed(self, past: Sequence[Entry], new: Sequence[Entry]) -> Iterator[tuple[Script, Sequence[Op]]]:
        """The keys of a first layer depend on nothing but their own tokens."""
        if len({entry.pos for entry in past}) == len(past) and past[-1].pos < len(past) + _CELLS:
            filled = Script(run=with_fillers(past))
            edits = net_edits(filled.run, past)
            if self._allowed((), filled.ops) and self._allowed(filled.run, edits):
                yield filled.then(edits, past, new), ()

    def _allowed(self, entries: Sequence[Entry], ops: Sequence[Op]) -> bool:
        n_cells = len(entries) + sum(len(op.feeds[0].tokens) for op in ops if isinstance(op, Decode))
        state = History(self._model, self._options(n_cells), (history.Sequence(tuple(entries)),), {})
        for op in ops:
            verdict = judge(state, op)
            if verdict.duty is Duty.MUST_REFUSE or self._capabilities.objection(state, op, verdict):
                return False
            state = verdict.after
        return True

    @functools.cached_property
    def _relative(self) -> bool:
        """Whether only distances count. It is measured, without any shift, since a config does not reliably say."""
        spec = self._model.memory_spec
        if spec.n_positions < MemorySpec().n_positions or any(window.chunked for window in spec.windows):
            return False
        near = [Entry(Record(i * 37 % self._model.n_vocab, i), i) for i in range(12)]
        far = moved(near, _FAR)
        if not self._allowed((), [decode_of(far)]):
            return not spec.attention
        answers = []
        for run in (near, far):
            with contextlib.closing(self._open(self._options(1))) as driver:
                answers.append(self._send(driver, [decode_of(run)]))
        state = History.empty(self._model, self._options(1))
        allowed = tolerance(state, history.Sequence(peak=_FAR), self._capabilities.arithmetic)
        return bool(relative_errors(*answers).max() <= allowed)

    def _compute(self, script: Script, follows: Record | None, steps: Sequence[Op]) -> HostArray:
        if not script.earlier and script.run[0].pos == 0 and self._forward:
            tokens = [entry.record.token for entry in script.run]
            return self._checked(self._forward(tokens), len(tokens))
        afresh = not steps or (not script.earlier and len(script.run) <= _SHORT)
        driver, options = self._sessions.pop(follows) if follows in self._sessions else (None, self._context)
        if driver is None or afresh or len(script.entries) > options.n_ctx:
            if driver is not None:
                driver.close()
            steps = script.ops
            options = self._options(sum(len(op.feeds[0].tokens) for op in steps if isinstance(op, Decode)))
            driver = self._open(options)
        self._sessions[script.run[-1].record] = driver, options
        if len(self._sessions) > self._context.n_seq_max + 1:
            self._sessions.pop(next(iter(self._sessions)))[0].close()
        return self._send(driver, steps)

    @functools.cached_property
    def _forward(self) -> Callable[[Sequence[int]], ArrayLike] | None:
        session = self._target.open(self._model, self._options(1))
        self._cleanup.callback(Driver(session, self._capabilities).close)
        return getattr(session, "forward", None)

    def _options(self, n_cells: int) -> ContextOptions:
        """The plainest. A sequence gets no fewer cells than in the case, since LongRoPE may choose by that number."""
        share = self._context.n_ctx // (1 if self._context.kv_unified else self._context.n_seq_max)
        return ContextOptions(
            n_ctx=max(share, -(-n_cells // _CELLS) * _CELLS), n_seq_max=1, n_ubatch=512, swa_full=True
        )

    def _open(self, options: ContextOptions) -> Driver:
        return Driver(self._target.open(self._model, options), self._capabilities)

    def _send(self, driver: Driver, ops: Sequence[Op]) -> HostArray:
        """The logits of the last operation, a decode. Each decode names its start, so the driver needs no history."""
        empty = History.empty(self._model, self._options(1))
        results = [driver.send(empty, op) for op in ops]
        assert isinstance(ops[-1], Decode)
        return self._checked(results[-1], len(ops[-1].feeds[0].tokens))

    def _checked(self, logits: ArrayLike, n_rows: int) -> HostArray:
        rows = np.array(logits, np.float64)
        if rows.shape != (n_rows, self._model.n_vocab) or not np.isfinite(rows).all():
            raise Unsupported("self-replay has no reference: its logits are not finite, or have the wrong shape")
        return rows


@contextlib.contextmanager
def _as_reference() -> Iterator[None]:
    """A reference that fails proves nothing about the case."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise Unsupported(f"self-replay has no reference: {type(error).__name__}: {error}") from error
