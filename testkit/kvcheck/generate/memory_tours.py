"""A memory's short cases: their set-ups, their prepared states, and how a tour of them is laid out."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ContextOptions, split_settings
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.ops import Clear, SeqRm
from kvcheck.generate.covering import Covering, Menu, other_models
from kvcheck.generate.memory_cases import MoveList
from kvcheck.generate.memory_forms import FORMS, MAIN_FORMS, PAST_A_WINDOW, WITH_ROUNDING, Form, Spot
from kvcheck.generate.tours import Layout, Leg, Tour, alone, in_pairs
from kvcheck.models.building import hparam_draws, sizes_for
from kvcheck.oracle.history import History
from kvcheck.protocols.memory import Target
from kvcheck.protocols.setup import option_draws
from kvengine import ModelError, OptionError

ONE, TWO, APART, LONG = "one sequence", "two sequences", "two that start late and lie apart", "past the window"
_N_MIXED = 3
"""The fewest set-ups that change all options at once."""
_MOST_TOKENS = 260
"""Enough to outgrow a window's cache that is rounded up to 256 cells."""
_ROOM_FOR_A_LEG = 9
_MOST_SHIFTS = 3


def memory_tours(target: Target, blank: Case, fixed: Mapping[str, Any]) -> Iterator[Tour]:
    """Each form alone comes first. `blank` has the `fixed` settings."""
    given, menu = split_settings(fixed)[1], option_draws(target, blank.build_model())
    usual = {name: values[0] for name, values in menu.items()}
    first = usual | {name: max(menu[name]) for name in ("n_rollback", "poison") if name in menu}
    split = usual | {"kv_unified": False} if False in menu.get("kv_unified", ()) and "kv_unified" not in given else None

    def tours(model: Case, options: Mapping[str, Any], state: str, legs: Iterable[Leg]) -> Iterator[Tour]:
        with contextlib.suppress(OptionError):  # these values may not suit the given ones
            yield from Tour(replace(model, context=ContextOptions(**{**options, **given})), state, (*legs,)).in_parts()

    yield from tours(blank, first, TWO, alone(FORMS))
    yield from tours(blank, split or usual, APART, alone(FORMS))
    for change, state in _single_changes(menu, first):
        yield from tours(blank, first | change, state, alone(MAIN_FORMS))
    models, covering = [*other_models(blank)], Covering(first, split or usual)
    # Rounding would hide what the other settings do.
    exact = {"cache_type": usual.get("cache_type", "f32"), "cache_type_v": None}
    for model, state in zip([*models, *[blank] * (_N_MIXED - len(models))], itertools.cycle((ONE, TWO, APART))):
        options = covering.choose(option_draws(target, model.build_model()), exact | given)
        yield from tours(model, options, state, alone(MAIN_FORMS))
    for model, rounded in _rounded(target, blank, given):
        yield from tours(model, usual | rounded, ONE, alone(WITH_ROUNDING))
    if blank.build_model().memory_spec.windows:
        tight = {name: pick(menu[name]) for name, pick in (("n_ctx", max), ("n_ubatch", _a_small)) if name in menu}
        yield from tours(blank, usual | tight, LONG, alone(PAST_A_WINDOW))
    yield from tours(blank, usual | {"n_rollback": first.get("n_rollback", 0)}, TWO, in_pairs(MAIN_FORMS))
    if split:
        yield from tours(blank, split, TWO, (pair for pair in in_pairs(MAIN_FORMS) if "copy" in pair))


def _single_changes(menu: Menu, first: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with its prepared state. They choose another path of the engine, which a mixed set-up may bar."""
    for name in ("cache", "flash_attn", "swa_full", "max_kv_size", "n_gpu_layers", "kv_offload", "split_mode"):
        yield from (({name: value}, TWO) for value in dict.fromkeys(menu.get(name, ())) if value != first[name])
    for name, pick, state in (("n_ubatch", min, TWO), ("n_seq_max", max, APART)):
        if name in menu and pick(menu[name]) != first[name]:
            yield {name: pick(menu[name])}, state


def _a_small(sizes: Sequence[int]) -> int:
    return min(sizes, key=lambda size: abs(size - 8))


def _rounded(target: Target, blank: Case, given: Mapping[str, Any]) -> Iterator[tuple[Case, dict[str, str]]]:
    """Half precision; q8_0 on each size of head that its blocks divide; and on the last, q4_0 with values of q8_0."""
    model = blank.build_model()
    sizes = [name for name in sizes_for(model, {"cache_type": "q8_0"}) if name not in blank.model]
    wider = [replace(blank, model={name: n, **blank.model}) for name in sizes for n in hparam_draws(model)[name][1:]]
    setups = [(blank, {"cache_type": "f16"}), *((case, {"cache_type": "q8_0"}) for case in wider or [blank])]
    setups.append((setups[-1][0], {"cache_type": "q4_0", "cache_type_v": "q8_0"}))
    for case, types in setups if "cache_type" not in given else ():
        with contextlib.suppress(ModelError):  # the size may not suit the given ones
            menu = option_draws(target, case.build_model())
            if all(value in menu.get(name, ()) for name, value in types.items()):
                yield case, types


def lay_out_memory(target: Target, tour: Tour) -> Layout:
    way, n_opening = _Way(target, tour), 0
    ends: list[tuple[Leg, int]] = []
    rest: tuple[Leg, ...] = ()
    for i, leg in enumerate(tour.legs):
        if not way.prepare(leg) and ends:
            rest = tour.legs[i:]
            break
        n_opening = n_opening or len(way.moves.ops)
        if way.walk(leg):
            ends.append((leg, len(way.moves.ops)))
    ops = way.moves.ops[: ends[-1][1]] if ends else []
    return Layout(replace(tour.setup, ops=tuple(ops)), ends, n_opening, rest).without(tour.without)


class _Way:
    """The operations of one tour. After each leg comes a token for every live sequence, which shows what it holds."""

    def __init__(self, target: Target, tour: Tour) -> None:
        model, options = tour.setup.build_model(), tour.setup.memory_options
        self.moves = MoveList(History.empty(model, options), target.capabilities(model, options), tour.setup.strict)
        self._n_vocab, self._counter = model.n_vocab, itertools.count(1)
        last = options.n_seq_max - 1
        n_shares = min(options.n_seq_max, 3 if tour.state == APART else 2) if options.kv_unified else last + 1
        most = min(options.n_ctx // n_shares, model.memory_spec.n_positions // 2) - _ROOM_FOR_A_LEG
        wanted = {ONE: {0: 6}, TWO: {1: 3, 0: 6}, APART: {last: 3, 0: 6}, LONG: {0: _MOST_TOKENS}}[tour.state]
        self._lengths = {seq: max(min(n, most), 2) for seq, n in sorted(wanted.items()) if seq <= last}
        self._longest = max(min(most, 24), self._lengths[0] + 3)
        self._start = 5 if tour.state == APART else None
        self._other = min(last, 1)

    def prepare(self, leg: Leg) -> bool:
        """Undo what the legs so far have left in the way. False if the target has no calls for that."""
        spoilt = [seq for seq in self.moves.history.live() if self._is_spoilt(seq)]
        if not (self.moves.offer_all([SeqRm(seq) for seq in spoilt]) or self.moves.offer_all([Clear()])):
            return False
        # Unless a copy is to overwrite it, a second sequence that had to go comes back later, which saves a decode.
        can_wait = leg[0] != "copy" and len(self.moves.history.seqs[0].entries) >= self._lengths[0]
        return can_wait or self._feed(each_live=0)

    def walk(self, leg: Leg) -> bool:
        """False, and nothing is added, unless the target may be sent all of it."""
        mark = self.moves.mark()
        if self._offer([FORMS[name] for name in leg]) and self._feed(each_live=1):
            return True
        self.moves.back_to(mark)
        return False

    def _offer(self, forms: Sequence[Form]) -> bool:
        at = Spot(self.moves.history, 0, self._other, self._tokens)
        if not all(self.moves.offer_all(form.earlier(at)) for form in dict.fromkeys(forms)):
            return False
        for form in forms:
            if not (ops := form.ops(at)) or not self.moves.offer_all(ops):
                return False
            at = at.after(ops, self.moves.history)
        return True

    def _is_spoilt(self, seq: int) -> bool:
        sequence, first = self.moves.history.seqs[seq], self.moves.history.seqs[0]
        has_ties = len({entry.pos for entry in sequence.entries}) < len(sequence.entries)
        shares = seq > 0 and not {each.record for each in first.entries}.isdisjoint(e.record for e in sequence.entries)
        is_worn = len(sequence.entries) > self._longest or sequence.n_shifts > _MOST_SHIFTS
        return seq not in self._lengths or has_ties or shares or is_worn

    def _feed(self, *, each_live: int) -> bool:
        """One decode. It also brings the sequences of the prepared state up to their lengths."""
        feeds = []
        for seq, sequence in enumerate(self.moves.history.seqs):
            missing = self._lengths.get(seq, 0) - len(sequence.entries)
            if (n := max(missing, each_live if sequence.entries else 0)) > 0:
                feeds.append(Feed((seq,), self._tokens(n), None if sequence.entries else self._start))
        plain = [feed._replace(start=None) for feed in feeds]  # for a target whose sequences all start at 0
        return not feeds or any(self.moves.offer_all([Decode(tuple(each))]) for each in (feeds, plain))

    def _tokens(self, n: int) -> tuple[int, ...]:
        return tuple(37 * next(self._counter) % self._n_vocab for _ in range(n))
