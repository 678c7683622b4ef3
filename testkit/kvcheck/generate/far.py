"""The few cases of a run that go far in one direction. Each reaches its size, and then meets every kind of edit there.

They come at fixed turns, so that no run of 100 cases misses one by chance. The dearest come last.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kvcheck.cases.case import Case
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.ops import Load, Op, Save, SeqAdd, SeqCp, SeqRm
from kvcheck.generate.choices import Choices
from kvcheck.generate.far_models import MOST_IN_A_TABLE, far_hparams, is_too_dear
from kvcheck.generate.moves import Scale
from kvcheck.generate.workloads import Workloads
from kvcheck.models.building import hparam_draws
from kvcheck.oracle.contract import room
from kvcheck.protocols.memory import Target
from kvcheck.protocols.setup import option_draws
from kvengine import EngineError, Model

_SPARE = 160
"""Cells for each sequence beyond those of the opening."""
_SHARPEST = {"cache_type": "f32", "cache_type_v": None, "flash_attn": False, "swa_full": False, "max_kv_size": None}
"""Half precision would hide one wrong token among thousands, and a window cache of full size never evicts."""


class Openings(Workloads):
    """Each public method takes an empty memory as far as the size."""

    def far_start(self, size: int) -> list[Op]:
        """Just below the position, so that the first tokens cross it."""
        start = max(self._scale.position - self._choices.below(6), 0)
        return [Decode((self._feed((self._any_seq(),), 6)._replace(start=start),))]

    def prompt(self, size: int) -> list[Op]:
        seq = self._any_seq()
        size = max(min(size, self._scale.position, room(self._history, [seq])), 1)
        return [Decode((self._feed((seq,), size)._replace(start=None),), self._choices.pick(("all", "all", "last")))]

    def batches(self, size: int) -> list[Op]:
        """Kernels work in chunks: batches that end at a chunk's edge, and on either side of it."""
        seq, other = self._seq, self._other()
        lengths = [size, *(size // 2**i + near for i in (1, 2, 3) for near in (0, 1))]
        lengths = [1, *self._choices.shuffled(lengths)]
        ops: list[Op] = [self._decode(self._choices.pick((seq, other)), n) for n in lengths]
        return [*ops, Decode(tuple(self._feed((each,), size // 2)._replace(start=None) for each in {seq, other}))]

    def holes(self, size: int) -> list[Op]:
        """A full cache loses every other token, and another sequence needs each of those cells."""
        n, other = min(room(self._history, [self._seq]), 1024), self._other()
        removals = [SeqRm(self._seq, pos, pos + 1) for pos in range(1, 2 * size, 2)]
        return [self._decode(self._seq, n), *removals, self._decode(other, size), SeqRm(other)]

    def wrap(self, size: int) -> list[Op]:
        """Through a window of this size, and on until its cache has had to evict."""
        n_cells = self._window_cells(size)
        return [self._decode(self._seq, size - 1), self._decode(self._seq, 2), self._decode(self._seq, n_cells - size)]

    def rewinds(self, size: int) -> list[Op]:
        """Into the last batch: as deep as was promised, and less deep; also after a save and a load."""
        seq, depth, length = self._seq, self._history.options.n_rollback, 0
        ops: list[Op] = []
        for back in (depth, depth, max(depth - 1, 0), self._choices.size(1, max(depth, 1))):
            swap: list[Op] = [] if ops else [Save(seq), SeqRm(seq), Load(seq)]
            ops += [self._decode(seq, 2 + back), *swap, SeqRm(seq, length + 2), self._decode(seq, 1)]
            length += 3
        for window in self._history.model.memory_spec.windows[:1]:  # just as its cache has had to evict
            n_cells = min(self._window_cells(window.size), room(self._history, [seq]) - 1)
            ops += [self._decode(seq, max(n_cells - length, 1)), self._decode(seq, 1), SeqRm(seq, n_cells + 1 - depth)]
        return [*ops, self._decode(seq, max(depth, 1))]

    def high_ids(self, size: int) -> list[Op]:
        """With a low id beside them, which a narrow or wrapped one would meet."""
        last = len(self._history.seqs) - 1
        return [self._decode(seq, 3) for seq in sorted({0, last // 2, last})]

    def forks(self, size: int) -> list[Op]:
        """All but one leave again, while others need cells: a count of users that stops short frees them too soon."""
        last = len(self._history.seqs) - 1
        ops: list[Op] = [self._decode(0, 5), *(SeqCp(0, seq) for seq in range(1, last + 1))]
        for n_gone in range(1, last + 1):
            at_edge = n_gone & (n_gone - 1) == 0 or n_gone & (n_gone + 1) == 0
            ops += [SeqRm(n_gone - 1), self._decode(0, 6), SeqRm(0)] if at_edge else [SeqRm(n_gone - 1)]
        return [*ops, self._decode(last, 1), *(SeqCp(last, seq) for seq in range(last)), *self._step_all()]

    def crowd(self, size: int) -> list[Op]:
        everyone = tuple(range(len(self._history.seqs)))
        return [Decode((self._feed(everyone, 4)._replace(start=None),)), *self._step_all()]

    def rush(self, size: int) -> list[Op]:
        """All sequences grow side by side, so that a window cache has to evict from each."""
        seqs = range(len(self._history.seqs))
        return [Decode(tuple(self._feed((seq,), 6)._replace(start=None) for seq in seqs), "last") for _ in range(6)]

    def _step_all(self) -> list[Op]:
        """A token for each sequence. Then the first leaves and returns, and must not be given cells that are in use."""
        tokens = self._choices.tokens(len(self._history.seqs), self._history.model.n_vocab)
        step = Decode(tuple(Feed((seq,), (token,)) for seq, token in enumerate(tokens)))
        return [step, SeqRm(0), self._decode(0, 6), self._decode(len(tokens) - 1, 1)]

    def generation(self, size: int) -> list[Op]:
        """Token by token."""
        steps: list[Op] = [self._decode(self._seq, 1) for _ in range(5)]
        return steps * (size // 5 + 1)

    def answer(self, size: int) -> list[Op]:
        """A fork shares the prompt for all of a long generation. Then it leaves, and must not free those cells."""
        seq, other = self._seq, self._other()
        leave: list[Op] = [SeqRm(other), self._decode(other, 8), self._decode(seq, 1)]
        return [self._decode(seq, 8), SeqCp(seq, other), *self.generation(size), *leave]

    def nudges(self, size: int) -> list[Op]:
        """Shifts, with no decode between them."""
        return [self._decode(self._seq, 6), *[SeqAdd(self._seq, 1, self._choices.pick((None, 3)))] * size]

    def rounds(self, size: int) -> list[Op]:
        """A server's day: it slides a conversation's context, forks it for a request, and swaps it out and in."""
        seq, other, keep = self._seq, self._other(), self._choices.below(3)
        slide: list[Op] = [self._decode(seq, 2), SeqRm(seq, keep, keep + 2), SeqAdd(seq, -2, keep + 2)]
        fork: list[Op] = [SeqCp(seq, other), SeqRm(other)] if other != seq else []
        day: list[Op] = [*slide, *fork, Save(seq), Load(seq)]
        return [self._decode(seq, 12), *day * size]


class Direction(NamedTuple):
    opening: Callable[[Openings, int], list[Op]]
    settings: Callable[[int, Choices], Mapping[str, Any]]
    """For a size: the options and hyperparameters that it takes, and the `position` that edits go to."""
    needs: tuple[str, ...] = ("n_ctx",)
    """Those of them without which it goes nowhere."""


def _room(n_tokens: int, n_seq: int = 2) -> dict[str, Any]:
    return {"n_ctx": n_seq * (n_tokens + _SPARE), "n_seq_max": n_seq}


def _long(n_tokens: int, n_ubatch: int) -> dict[str, Any]:
    return {**_room(n_tokens), "n_ubatch": n_ubatch, "position": n_tokens, "poison": False}


def _many(n_seq: int, n_tokens: int) -> dict[str, Any]:
    return {"n_ctx": n_seq * n_tokens, "n_seq_max": n_seq, "n_ubatch": 512, "poison": False}


def _rounded(n_tokens: int, choices: Choices) -> dict[str, Any]:
    """As deployed: such kernels take other paths for many queries, and for many keys."""
    narrow = choices.pick(("f16", "q8_0"))
    return {**_long(n_tokens, choices.size(129, 512)), "cache_type": narrow, "flash_attn": True}


_SEQUENCES = ("n_seq_max", "n_ctx")
POSITION = Direction(Openings.far_start, lambda size, _: {**_room(0), "position": size}, ("position",))
PROMPT = Direction(Openings.prompt, lambda size, choices: _long(size, choices.size(min(size, 257), min(size, 1024))))
ROUNDED = Direction(Openings.prompt, _rounded)
HOLES = Direction(Openings.holes, lambda size, choices: {**_many(2, choices.pick((128, 256))), "kv_unified": True})
BATCHES = Direction(Openings.batches, lambda size, choices: _long(4 * size, size * choices.pick((1, 2))))
WINDOW = Direction(
    Openings.wrap, lambda size, choices: {**_long(3 * size, choices.size(16, 64)), "window": size}, ("window",)
)
REWIND = Direction(
    Openings.rewinds,
    lambda size, choices: {**_long(3 * size, choices.size(size * 2 // 3, 2 * size)), "n_rollback": size},
    ("n_rollback",),
)
IDS = Direction(Openings.high_ids, lambda size, _: _many(size, 128), _SEQUENCES)
STREAMS = Direction(Openings.high_ids, lambda size, _: {**_many(size, 512), "kv_unified": False}, _SEQUENCES)
FORKS = Direction(Openings.forks, lambda size, _: {**_many(size, 32), "kv_unified": True}, _SEQUENCES)
CROWD = Direction(Openings.crowd, lambda size, _: {**_many(size, 16), "kv_unified": True}, _SEQUENCES)
RUSH = Direction(Openings.rush, lambda size, _: {**_many(size, 48), "n_ubatch": 64, "kv_unified": True}, _SEQUENCES)
GENERATION = Direction(Openings.generation, lambda size, _: {**_room(size), "poison": False})
ANSWER = Direction(Openings.answer, lambda size, _: {**_room(size), "kv_unified": True, "poison": False})
NUDGES = Direction(Openings.nudges, lambda size, _: _room(0))
ROUNDS = Direction(Openings.rounds, lambda size, _: {"n_ctx": 96, "n_seq_max": 2, "poison": False})

TURNS: Mapping[int, tuple[Direction, int, int]] = {
    12: (POSITION, 2**15, 2**17),
    17: (FORKS, 9, 17),
    20: (BATCHES, 32, 64),
    23: (REWIND, 5, 17),
    26: (HOLES, 33, 65),
    28: (ROUNDED, 513, 600),
    30: (POSITION, 2**31, 2**31),
    32: (IDS, 257, 1024),
    34: (PROMPT, 513, 1025),
    36: (POSITION, 2**7, 2**12),
    38: (WINDOW, 257, 513),
    40: (NUDGES, 257, 300),
    42: (FORKS, 33, 65),
    44: (POSITION, 2**20, 2**24),
    46: (STREAMS, 130, 256),
    48: (REWIND, 33, 257),
    50: (BATCHES, 256, 256),
    52: (POSITION, 2**16 + 1, 2**18),
    54: (CROWD, 257, 260),
    56: (POSITION, 2**24, 2**30),
    58: (GENERATION, 257, 300),
    60: (ROUNDS, 65, 130),
    62: (PROMPT, 4097, 4200),
}
"""The cases of each hundred that go far, with the least and the most size. A default run has them all."""
DEAR_TURNS: Mapping[int, tuple[Direction, int, int]] = {
    103: (ROUNDS, 257, 300),
    115: (RUSH, 65, 129),
    130: (WINDOW, 1024, 1025),
    178: (ANSWER, 1025, 1100),
    190: (BATCHES, 1024, 1024),
}
"""Those of each two hundred that go farther than a default run can afford."""


class Reach(NamedTuple):
    """How far one case goes."""

    case: Case
    """With the settings that it takes."""
    scale: Scale
    opening: Callable[[Openings], list[Op]]


def draw_reach(target: Target, blank: Case, usual: Case, fixed: Mapping[str, Any], choices: Choices) -> Reach | None:
    """None if it is the turn of a small case, or the target cannot go that way. `usual` has the drawn options."""
    model = blank.build_model()
    capabilities, menu = target.capabilities(model, blank.memory_options), option_draws(target, model)
    turn = TURNS.get(choices.turn() % 100) or DEAR_TURNS.get(choices.turn() % 200)
    if not capabilities.limits or not turn:
        return None
    direction, least, most = turn
    if is_too_dear(min(most, 1000) if direction is POSITION else most, model, blank.self_replay):
        return None
    draws = hparam_draws(model) if isinstance(model, Model) else {}
    size = choices.size(least, most)
    wanted = {**_SHARPEST, **direction.settings(size, choices)}
    free = {*capabilities.limits, *menu, *draws} - {*fixed, *blank.model}
    if not all(name in free or (name == "n_ctx" and fixed.get(name, 0) >= wanted[name]) for name in direction.needs):
        return None
    options: dict[str, Any] = {
        name: min(value, capabilities.limits.get(name, max(menu[name]))) if type(value) is int else value
        for name, value in wanted.items()
        if name in menu and name not in fixed and (type(value) is int or value in menu[name])
    }
    position = min(wanted.get("position", 0), capabilities.limits.get("position", MOST_IN_A_TABLE))
    outgrows_table = position > 0 and model.memory_spec.n_positions < MOST_IN_A_TABLE
    hparams = far_hparams(model, blank.model, MOST_IN_A_TABLE if outgrows_table else 0, capabilities.arithmetic)
    hparams |= {name: wanted[name] for name in draws if name in wanted}
    try:
        case = replace(blank, model={**hparams, **blank.model}, context=replace(usual.memory_options, **options))
        position = min(position, case.build_model().memory_spec.n_positions - _SPARE)
    except EngineError:  # these values do not suit the given ones
        return None
    return Reach(case, Scale(max(position, 0)), lambda openings: direction.opening(openings, size))
