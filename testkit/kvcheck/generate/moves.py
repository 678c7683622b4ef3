"""Choosing the next operations from the history, so that they hit live positions and edges."""

from collections.abc import Sequence
from typing import NamedTuple

from kvcheck.cases.decode import Decode, Feed, Logits
from kvcheck.cases.ops import Clear, Load, Op, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.generate.choices import Choices
from kvcheck.oracle.contract import room
from kvcheck.oracle.history import History

FEW = 4
"""Sequences. A move forks to no more."""
_LOGITS: tuple[Logits, ...] = (*("all",) * 11, (0, 2, 3, 6), "last", "last", "none")


class Scale(NamedTuple):
    """How far the moves of a far case go."""

    position: int
    """The most for a first position, a shift or a divisor."""


class Moves:
    """Each public method makes one operation, with any that must come just before it."""

    def __init__(self, history: History, choices: Choices, scale: Scale | None = None) -> None:
        self._history = history
        self._choices = choices
        self._is_far, self._scale = scale is not None, scale or Scale(0)
        longest = max(len(sequence.entries) for sequence in history.seqs) if scale else 0
        self._seq = self._among([seq for seq in history.live() if 2 * len(history.seqs[seq].entries) > longest] or [0])
        """The live sequence that the move is about."""
        self._positions = [entry.pos for entry in history.seqs[self._seq].entries] or [0]

    def decode(self) -> list[Op]:
        choices, n_seq = self._choices, len(self._history.seqs)
        first = self._any_seq() if choices.one_in(3) else self._seq
        step = choices.pick((1, -1))
        seqs = [(first + step * i) % n_seq for i in range(min(choices.pick((1, 1, 1, 1, 2, 2, 4)), n_seq))]
        feeds = tuple(self._feed((seq,)) for seq in seqs)
        return [Decode(feeds, choices.pick(_LOGITS), len(feeds) > 1 and choices.one_in(2))]

    def look(self, seqs: Sequence[int]) -> list[Op]:
        """A token or two for each, which shows what an edit has left them."""
        return [self._decode(seq, 1 + self._choices.below(2)) for seq in seqs]

    def fill(self) -> list[Op]:
        """Up to the capacity, or just short of it, or just past it."""
        n = room(self._history, [self._seq]) + self._choices.pick((0, 0, -1, -3, 1, 2))
        return [self._decode(self._seq, min(max(n, 1), 330))]

    def share(self) -> list[Op]:
        """Tokens for two sequences at once, which may then part within the batch."""
        other = self._other()
        if other == self._seq:
            return self.decode()
        feeds = [self._feed(tuple(sorted((self._seq, other))))]
        feeds += [self._feed((other,))._replace(start=None)] if self._choices.one_in(3) else []
        return [SeqCp(self._seq, other), Decode(tuple(feeds))]

    def remove(self) -> list[Op]:
        return [SeqRm(None if self._choices.one_in(8) else self._seq, *self._range())]

    def copy(self) -> list[Op]:
        whole = not self._choices.one_in(3)
        dst = self._seq if self._choices.one_in(12) else self._other()
        return [SeqCp(self._seq, dst, *((None, None) if whole else self._range()))]

    def keep(self) -> list[Op]:
        return [SeqKeep(self._any_seq() if self._choices.one_in(4) else self._seq)]

    def clear(self) -> list[Op]:
        return [Clear()]

    def shift(self) -> list[Op]:
        choices, positions = self._choices, self._positions
        i = 0 if self._is_far and choices.one_in(2) else positions.index(choices.pick(positions))
        gap = positions[i] - (positions[i - 1] + 1 if i else 0)
        if self._scale.position and not choices.one_in(4):
            return [SeqAdd(self._seq, self._far_delta(gap), positions[i] if i else None)]
        if i and choices.one_in(5):  # the head, instead of the tail
            return [SeqAdd(self._seq, choices.pick((gap or 1, 1, -positions[0] or 1)), None, positions[i])]
        delta = choices.pick((1, -gap or 2, -gap or 3, -1, -gap - 1, 7, 40))
        return [SeqAdd(self._seq, delta, positions[i] if i or choices.one_in(2) else None)]

    def divide(self) -> list[Op]:
        p1 = None if self._choices.one_in(2) else self._edge()
        d = self._choices.pick((2, 2, 2, 3, 4, 1))
        d = self._far(self._scale.position) if self._scale.position and self._choices.one_in(2) else d
        return [SeqDiv(self._seq, d, self._edge() if self._choices.one_in(5) else None, p1)]

    def save(self) -> list[Op]:
        return [Save(None if self._choices.one_in(4) else self._seq, self._choices.below(2))]

    def load(self) -> list[Op]:
        slots = self._history.slots
        if not slots:
            return self.save()
        slot = self._choices.pick(sorted(slots))
        return [Load(None if isinstance(slots[slot], tuple) else self._any_seq(), slot)]

    def mistake(self) -> list[Op]:
        """Something that must be refused, often after valid work in the same call."""
        choices, seq, n_seq = self._choices, self._seq, len(self._history.seqs)
        good = self._feed((seq,))
        other = (self._other() if n_seq > 1 else n_seq,)
        n_seq = seq + choices.pick((2**16, 2**30)) if self._is_far else n_seq  # in few bits, it would be a valid id
        bad_token = choices.pick((self._history.model.n_vocab, -1))
        overflow = 2**31 - 1 if self._is_far else 50
        whole = None if choices.one_in(3) else seq
        bad_arguments: list[Op] = [
            SeqRm(n_seq),
            SeqCp(seq, n_seq),
            SeqKeep(-1),
            Save(n_seq),
            SeqDiv(seq, 0),
            SeqRm(seq, -1),
        ]
        damaged: list[Op] = [
            Save(whole),
            Load(None if whole is None else self._any_seq(), 0, choices.pick((1, 100, 1000))),
        ]
        mistakes: list[list[Op]] = [
            [Decode((good._replace(tokens=(*good.tokens, bad_token)),))],
            [Decode((good, Feed((n_seq,), (1,))))],
            [Decode((good._replace(start=self._positions[-1] + choices.pick((0, 2))),))],
            [Decode((good, Feed(other, (1,), -1)))],
            [Decode((Feed((seq, *other), (1,)),))],
            [choices.pick(bad_arguments)],
            [SeqAdd(seq, choices.pick((-self._positions[-1] - 1, overflow, -3)), *self._range())],
            [Save(whole), Load(seq if whole is None else None)],
            damaged,
            damaged,
        ]
        return choices.pick(mistakes)

    def _any_seq(self) -> int:
        return self._among(range(len(self._history.seqs)))

    def _other(self) -> int:
        return self._among([seq for seq in range(len(self._history.seqs)) if seq != self._seq] or [self._seq])

    def _among(self, seqs: Sequence[int]) -> int:
        """Of many, the last is the likeliest."""
        if len(seqs) <= FEW:
            return self._choices.pick(seqs)
        return seqs[self._choices.pick((0, -1, -1, self._choices.size(1, len(seqs) - 1)))]

    def _few_seqs(self) -> list[int]:
        """All, unless they are many."""
        seqs = range(len(self._history.seqs))
        return list(seqs) if len(seqs) <= FEW else sorted({self._seq, *(self._any_seq() for _ in range(FEW - 1))})

    def _far(self, most: int) -> int:
        return self._choices.size(max(most // 2 if self._choices.below(3) else 1, 1), max(most, 1))

    def _far_delta(self, gap: int) -> int:
        """Down into the gap, or up as far as the scale and the model allow."""
        headroom = min(self._scale.position, self._history.model.memory_spec.n_positions - self._positions[-1] - 64)
        if gap > 1 and (headroom < gap // 2 or self._choices.one_in(2)):
            return -self._choices.pick((gap, self._far(gap)))
        return self._far(headroom)

    def _decode(self, seq: int, n: int) -> Decode:
        return Decode((self._feed((seq,), n)._replace(start=None),))

    def _feed(self, seqs: tuple[int, ...], n: int | None = None) -> Feed:
        free = n is None and not any(self._history.seqs[seq].entries for seq in seqs)
        start = self._choices.pick((1, 5, 250)) if free and self._choices.one_in(6) else None
        start = self._far(self._scale.position) if free and self._scale.position and self._choices.one_in(2) else start
        return Feed(seqs, self._choices.tokens(n or self._length(), self._history.model.n_vocab), start)

    def _length(self) -> int:
        """Mostly short; otherwise at the edge of a micro-batch or a window."""
        sizes = [window.size for window in self._history.model.memory_spec.windows if window.size <= 64]
        edges = [min(self._history.options.n_ubatch, 8), *sizes, *(2 * size for size in sizes)]
        if self._choices.one_in(4):
            return max(self._choices.pick(edges) + self._choices.pick((0, 1, -1)), 1)
        return self._choices.pick((1, 1, 1, 2, 2, 3, 4, 5, 7))

    def _edge(self) -> int:
        first, last = self._positions[0], self._positions[-1]
        windows = [last + 1 - window.size for window in self._history.model.memory_spec.windows]
        depth = self._history.options.n_rollback
        anywhere = self._choices.pick(self._positions)
        edges = (anywhere, anywhere, anywhere, last, last - 1, last + 1, last - depth, first, first + 1, last + 9)
        return max(self._choices.pick((*edges, *windows)), 0)

    def _range(self) -> tuple[int | None, int | None]:
        a, b = sorted((self._edge(), self._edge()))
        if self._is_far and self._choices.one_in(4):  # an end far past the last token, as callers write "to the end"
            return b, max(b, self._choices.pick((2**31 - 1, 2**16, 2**15, 2**24 + 1)))
        return self._choices.pick(((a, a + 1), (a, b), (a, b), (b, None), (b, None), (None, a), (None, None), (b, a)))
