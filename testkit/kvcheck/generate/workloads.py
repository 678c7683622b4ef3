"""Runs of operations that real workloads make, or that lead to a rare state."""

from collections.abc import Callable

from kvcheck.cases.decode import Decode
from kvcheck.cases.ops import Clear, Load, Op, Save, SeqAdd, SeqCp, SeqDiv, SeqRm
from kvcheck.generate.calls import Calls
from kvcheck.generate.moves import Moves
from kvcheck.oracle.contract import room


class Workloads(Calls):
    def context_shift(self) -> list[Op]:
        p0 = self._choices.pick(self._positions[:4])
        n = 1 + self._choices.below(max((self._positions[-1] - p0) // 2, 1))
        return [SeqRm(self._seq, p0, p0 + n), SeqAdd(self._seq, -n, p0 + n)]

    def prompt_reuse(self) -> list[Op]:
        other = self._other()
        return [SeqCp(self._seq, other), SeqRm(other, self._edge()), self._decode(other, self._length())]

    def speculate(self) -> list[Op]:
        n, end = 2 + self._choices.below(4), self._history.seqs[self._seq].next_pos
        return [self._decode(self._seq, n), SeqRm(self._seq, end + self._choices.below(n)), self._decode(self._seq, 1)]

    def beam(self) -> list[Op]:
        seqs = self._few_seqs()
        forks = [SeqCp(self._seq, seq) for seq in seqs if seq != self._seq]
        return [*forks, Decode(tuple(self._feed((seq,), 1) for seq in seqs)), SeqCp(self._any_seq(), self._any_seq())]

    def swap_slot(self) -> list[Op]:
        """With a shift pending, or else with as deep a rewind afterwards as was promised."""
        slot, dst, sequence = self._choices.below(2), self._any_seq(), self._history.seqs[self._seq]
        swap: list[Op] = [Save(self._seq, slot), SeqRm(self._seq), Load(dst, slot)]
        if self._choices.one_in(2):
            return [*self.shift(), *swap]
        return [*swap, SeqRm(dst, sequence.next_pos - sequence.rewindable)] if sequence.rewindable else swap

    def return_to_snapshot(self) -> list[Op]:
        """Save everything, go on, and come back."""
        return [Save(None), self._decode(self._seq, 2), Load(None)]

    def self_extend(self) -> list[Op]:
        end = self._choices.pick(self._positions) + 1
        return [SeqDiv(self._seq, 2, None, end), SeqAdd(self._seq, (end - 1) // 2 + 1 - end, end)]

    def parallel_samples(self) -> list[Op]:
        """Fork to some or all sequences and shift one of them, perhaps while an earlier shift is pending."""
        others = [seq for seq in self._few_seqs() if seq != self._seq]
        others = others[:1] if self._choices.one_in(3) else others
        pending = self.shift() if self._choices.one_in(2) else []
        shift = SeqAdd(
            self._choices.pick((self._seq, *others)), self._choices.pick((1, 3)), self._choices.pick(self._positions)
        )
        return [*pending, *(SeqCp(self._seq, other) for other in others), shift]

    def fragment(self) -> list[Op]:
        """Leave scattered free cells, then need them all."""
        holes = sorted({self._choices.pick(self._positions[:-1] or self._positions) for _ in range(2)})
        n_free = room(self._history, [self._seq]) + len(holes)
        return [*(SeqRm(self._seq, pos, pos + 1) for pos in holes), self._decode(self._seq, min(max(n_free, 1), 48))]

    def second_prompt(self) -> list[Op]:
        """About a whole micro-batch, in a context that has seen small ones and edits."""
        n_ubatch, seq = self._history.options.n_ubatch, self._any_seq()
        n = min(self._choices.size(n_ubatch // 2, n_ubatch + 1), room(self._history, [seq]) - 8, 300)
        return [self._decode(seq, max(n, 1))]

    def overrun(self) -> list[Op]:
        """Outrun a window-size cache, then look back at what it has let go."""
        choices, history = self._choices, self._history
        if not history.model.memory_spec.windows:
            return self.speculate()
        size, cells = self._window_cache()
        n = max(min(cells + 1 + choices.below(size), room(history, [self._seq]) - 2, 100), 1)
        end = history.seqs[self._seq].next_pos + n
        back = max(end - 1 - choices.below(n + 1), 0)
        looks: list[list[Op]] = [
            [SeqRm(self._seq, back)],
            [SeqRm(self._seq, back)],
            [SeqRm(self._seq, max(end - size - 1, 1))],
            [SeqCp(self._seq, self._other(), None, back)],
            [SeqDiv(self._seq, choices.pick((2, 4)))],
            [SeqDiv(self._seq, choices.pick((3, 8)))],
            [SeqRm(self._seq, back, end - 1), SeqAdd(self._seq, back + 1 - end, end - 1)],
            [self._decode(self._other(), size + 1)],
        ]
        return [self._decode(self._seq, n), *choices.pick(looks)]

    def brim(self) -> list[Op]:
        """Alone, fill a window-size cache with tokens that could go; then need their cells for a second sequence."""
        if not self._history.model.memory_spec.windows:
            return self.swap_slot()
        seq, other = self._seq, self._other()
        n = min(self._window_cache()[1] - self._choices.below(3), self._history.options.n_ctx // 2 - 1, 100)
        needs: list[list[Op]] = [[SeqCp(seq, other), SeqAdd(seq, 1)], [Save(seq), Load(other)]]
        return [Clear(), self._decode(seq, max(n, 1)), *self._choices.pick(needs)]

    def _window_cache(self) -> tuple[int, int]:
        """The size of one of the model's windows, and the fewest cells that its cache is likely to have."""
        size = min(self._choices.pick(self._history.model.memory_spec.windows).size, 32)
        return size, self._window_cells(size)

    def _window_cells(self, size: int) -> int:
        options = self._history.options
        return (size + options.n_rollback) * (options.n_seq_max if options.kv_unified else 1) + options.n_ubatch


Move = Callable[[Workloads], list[Op]]

EDITS: tuple[tuple[Move, int], ...] = (
    (Moves.remove, 6),
    (Moves.copy, 5),
    (Moves.shift, 5),
    (Moves.divide, 2),
    (Moves.save, 2),
    (Moves.load, 3),
    (Moves.keep, 3),
    (Moves.clear, 1),
    (Moves.share, 1),
    (Moves.fill, 1),
    (Moves.mistake, 2),
    (Workloads.context_shift, 2),
    (Workloads.prompt_reuse, 1),
    (Workloads.speculate, 2),
    (Workloads.beam, 1),
    (Workloads.swap_slot, 2),
    (Workloads.self_extend, 1),
    (Workloads.parallel_samples, 3),
    (Workloads.fragment, 1),
    (Workloads.overrun, 4),
    (Workloads.brim, 2),
    (Calls.checkpoint, 2),
    (Calls.stash, 1),
    (Calls.relay, 1),
    (Calls.spoil, 1),
    (Calls.abort, 2),
    (Calls.unplaced, 1),
    (Calls.wipe, 1),
)
"""Every move but a plain decode, with its weight."""
TOUR: tuple[Move, ...] = (
    *(Moves.remove, Moves.copy, Moves.shift, Moves.shift, Moves.shift, Moves.share, Moves.keep, Moves.divide),
    *(Workloads.context_shift, Workloads.prompt_reuse, Workloads.speculate, Workloads.parallel_samples),
    *(Moves.mistake, Workloads.swap_slot, Workloads.swap_slot, Workloads.return_to_snapshot, Calls.checkpoint),
)
"""What every far case meets."""
ALL_EDITS = tuple(move for move, weight in EDITS for _ in range(weight))
