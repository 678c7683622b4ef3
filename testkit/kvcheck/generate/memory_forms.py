"""The forms of operation that a memory's short cases are made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.decode_variants import AbortedDecode, UnplacedDecode
from kvcheck.cases.image import Image
from kvcheck.cases.ops import Clear, Load, Op, Relay, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.oracle.history import History

_NOW, _EARLIER = 0, 1
"""Slots."""


@dataclass(frozen=True)
class Spot:
    """Where a form acts."""

    history: History
    seq: int
    other: int
    tokens: Callable[[int], tuple[int, ...]]
    """So many new ones."""

    def pos(self, index: int) -> int:
        """That of one of the sequence's tokens, or of the nearest to it."""
        entries = self.history.seqs[self.seq].entries
        return entries[max(min(index, len(entries) - 1), -len(entries))].pos if entries else 0

    def feed(self, n: int) -> Feed:
        return Feed((self.seq,), self.tokens(n))

    def both(self, n: int = 3, n_other: int = 2) -> tuple[Feed, ...]:
        return (self.feed(n), Feed((self.other,), self.tokens(n_other)))[: 1 if self.seq == self.other else 2]

    def shared(self) -> Feed:
        return Feed(tuple(sorted({self.seq, self.other})), self.tokens(1))

    def after(self, ops: Sequence[Op], history: History) -> "Spot":
        """The next form acts on what a copy or a load has made."""
        last = ops[-1]
        moves_on = (isinstance(last, SeqCp) and last.dst == self.other) or last == Load(self.other, _NOW)
        return Spot(history, self.other, self.seq, self.tokens) if moves_on else replace(self, history=history)


@dataclass(frozen=True)
class Form:
    ops: Callable[[Spot], Sequence[Op]]
    """Empty, where the model has no such thing."""
    earlier: Callable[[Spot], Sequence[Op]] = lambda at: ()
    """What it needs at the start of its case, before any other form."""


def _image(at: Spot) -> list[Op]:
    return [Decode((at.feed(4),), image=Image(2))] if at.history.model.memory_spec.patch_width else []


def _context_shift(at: Spot) -> list[Op]:
    return [SeqRm(at.seq, at.pos(1), at.pos(3)), SeqAdd(at.seq, at.pos(1) - at.pos(3), at.pos(3))]


def _rewind_when_passed_over(at: Spot) -> list[Op]:
    """An engine may move the middle sequence's state aside, to compute its two neighbours together."""
    if at.history.options.n_seq_max < 3 or not at.history.model.memory_spec.states:
        return []
    three = Decode(tuple(Feed((seq,), at.tokens(2)) for seq in range(3)))
    return [Clear(), three, Decode(tuple(Feed((seq,), at.tokens(1)) for seq in (0, 2))), SeqRm(1, 1)]


def _damaged(seq: int | None, load: Load, *, file: bool = False) -> list[Op]:
    """Into an empty place, since some engines empty it first."""
    return [Save(seq, file=file), Clear() if load.seq is None else SeqRm(load.seq), load]


MAIN_FORMS: Mapping[str, Form] = {
    "a batch for two": Form(lambda at: [Decode(at.both())]),
    "an image": Form(_image),
    "an aborted decode": Form(lambda at: [AbortedDecode((at.feed(2),))]),
    "rewind": Form(lambda at: [SeqRm(at.seq, at.pos(-1))]),
    "remove from the middle": Form(lambda at: [SeqRm(at.seq, at.pos(1), at.pos(3))]),
    "remove": Form(lambda at: [SeqRm(at.seq)]),
    "copy": Form(lambda at: [SeqCp(at.seq, at.other)]),
    "keep": Form(lambda at: [SeqKeep(at.seq)]),
    "clear": Form(lambda at: [Clear()]),
    "shift": Form(lambda at: [SeqAdd(at.seq, 2)]),
    "divide": Form(lambda at: [SeqDiv(at.seq, 2)]),
    "save and load": Form(lambda at: [Save(at.seq), Load(at.other)]),
    "load an earlier snapshot": Form(lambda at: [Load(at.seq, _EARLIER)], lambda at: [Save(at.seq, _EARLIER)]),
    "save and load all": Form(lambda at: [Save(None), Load(None)]),
}
"""These are tried under every set-up, and in every ordered pair."""

VARIANTS: Mapping[str, Form] = {
    "a token": Form(lambda at: [Decode((at.feed(1),))]),
    "remove all": Form(lambda at: [SeqRm(None)]),
    "copy a prefix": Form(lambda at: [SeqCp(at.seq, at.other, None, at.pos(-1))]),
    "context shift": Form(_context_shift),
    "two begin together": Form(lambda at: [Clear(), Decode(at.both(1, 1))]),
    "a beam that is cut back": Form(
        lambda at: [Decode(at.both()), SeqCp(at.seq, at.other), SeqRm(at.other, at.pos(-1) + 3)]
    ),
    "a prompt": Form(lambda at: [Decode((at.feed(5),))]),
    "logits for the last": Form(lambda at: [Decode(at.both(), "last")]),
    "scattered logits": Form(lambda at: [Decode((at.feed(5),), (0, 2, 3))]),
    "an interleaved batch": Form(lambda at: [Decode(at.both(), interleave=True)]),
    "no positions": Form(lambda at: [UnplacedDecode(at.both())]),
    "a shared token": Form(lambda at: [SeqCp(at.seq, at.other), Decode((at.shared(),))]),
    "a shared token and more": Form(lambda at: [SeqCp(at.seq, at.other), Decode((at.shared(), at.feed(1)))]),
    "a bad token": Form(lambda at: [Decode((Feed((at.seq,), (*at.tokens(3), at.history.model.n_vocab)),))]),
    "rewind several": Form(lambda at: [SeqRm(at.seq, at.pos(-max(at.history.options.n_rollback, 2)))]),
    "rewind to the start": Form(lambda at: [SeqRm(at.seq, at.pos(1))]),
    "rewind past the start": Form(
        lambda at: [SeqRm(at.other), Decode((Feed((at.other,), at.tokens(1), 9),)), SeqRm(at.other, 7)]
    ),
    "rewind one that a batch passed over": Form(_rewind_when_passed_over),
    "remove the start": Form(lambda at: [SeqRm(at.seq, None, at.pos(2))]),
    "remove a tail from all": Form(lambda at: [SeqRm(None, at.pos(-1))]),
    "remove nothing": Form(lambda at: [SeqRm(at.seq, at.pos(3), at.pos(1)), SeqRm(at.seq, None, 0)]),
    "copy back": Form(lambda at: [SeqCp(at.other, at.seq)]),
    "keep another": Form(lambda at: [SeqKeep(at.other)]),
    "wipe": Form(lambda at: [Clear(data=True)]),
    "shift a tail": Form(lambda at: [SeqAdd(at.seq, 1, at.pos(-1))]),
    "shift out of order": Form(lambda at: [SeqAdd(at.seq, 9, None, at.pos(1))]),
    "divide a part": Form(lambda at: [SeqDiv(at.seq, 4, None, at.pos(-2))]),
    "load an empty snapshot": Form(lambda at: [SeqRm(at.other), Save(at.other), Load(at.seq)]),
    "load a checkpoint": Form(lambda at: [Save(at.seq, partial=True), Decode((at.feed(3),)), Load(at.seq)]),
    "load from the device": Form(lambda at: [Save(at.seq, device=True), Load(at.other)]),
    "load from a file": Form(lambda at: [Save(at.seq, file=True), Load(at.other)]),
    "load all from a file": Form(lambda at: [Save(None, file=True), Clear(), Load(None)]),
    "load from another context": Form(
        lambda at: [Save(at.seq), Relay(_NOW, {"n_ctx": 2 * at.history.options.n_ctx}), Load(at.other)]
    ),
    "load a cut snapshot": Form(lambda at: _damaged(at.seq, Load(at.other, cut=1))),
    "load a cut file": Form(lambda at: _damaged(at.seq, Load(at.other, cut=1), file=True)),
    "load a padded file": Form(lambda at: _damaged(None, Load(None, pad=1), file=True)),
}
FORMS = {**MAIN_FORMS, **VARIANTS}
WITH_ROUNDING = ("copy", "shift", "context shift", "save and load", "load from the device", "load from a file")
"""Those that move a cache's numbers, and so are tried with each of its formats."""
PAST_A_WINDOW = (
    *("rewind", "rewind several", "copy", "save and load", "shift", "context shift", "load a checkpoint"),
    *("copy a prefix", "rewind to the start", "divide"),
)
"""Those that are tried once a window has lost tokens."""
