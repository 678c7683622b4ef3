"""Hypothesis draws a whole case, by stepping the history. No arithmetic is done."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies as st

from kvcheck.cases.case import Case, ContextOptions, split_settings
from kvcheck.cases.ops import Load, Op
from kvcheck.fuzz.dice import N_BYTES, Dice
from kvcheck.fuzz.moves import EDITS, Moves
from kvcheck.models.catalogue import build_model, hparam_draws
from kvcheck.oracle.contract import DEEP_REWIND, NO_ROOM, judge
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import MOST_SHIFTS
from kvcheck.targets.protocol import Capabilities, Target
from kvengine import ModelError, OptionError

USUAL_LENGTH = 16


def cases(
    target: Target, arch: str, fixed: Mapping[str, Any] | None = None, *, n_moves: int = USUAL_LENGTH
) -> st.SearchStrategy[Case]:
    """Cases inside the target's preconditions. `fixed` holds hyperparameters and context options that are not drawn."""
    size = N_BYTES * (n_moves + 1)
    return st.binary(min_size=size, max_size=size).map(lambda entropy: _case(target, arch, fixed or {}, entropy))


def draw(strategy: st.SearchStrategy[Case], n: int, seed: int) -> list[Case]:
    """The same `n` cases for the same seed."""
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=n + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn[1:]  # the first is always the simplest


def _case(target: Target, arch: str, fixed: Mapping[str, Any], entropy: bytes) -> Case:
    setup, *rolls = (Dice(entropy[i : i + N_BYTES]) for i in range(0, len(entropy), N_BYTES))
    hparams, given = split_settings(fixed)
    case = Case(arch, (), _hparams(arch, hparams, setup))
    model = case.build_model()
    drawn = {name: setup.pick(values) for name, values in target.capabilities(model, ContextOptions()).options.items()}
    try:
        options = ContextOptions(**drawn | given)
    except OptionError:
        options = ContextOptions(**given)
    ops = _ops(History.empty(model, options), target.capabilities(model, options), setup, rolls)
    return dataclasses.replace(case, ops=tuple(ops), context=options)


def _hparams(arch: str, given: Mapping[str, Any], dice: Dice) -> dict[str, Any]:
    menu = hparam_draws(arch, given)
    drawn = {name: dice.pick(values[1:]) for name, values in menu.items() if dice.one_in(3)}
    try:
        build_model(arch, {**drawn, **given})
    except ModelError:  # the drawn values do not suit the given ones
        return dict(given)
    return {**drawn, **given}


def _ops(history: History, capabilities: Capabilities, setup: Dice, rolls: Sequence[Dice]) -> list[Op]:
    # Swarm testing: a case with only some kinds of edit piles them up, and gets where an even mix does not.
    swarm = [move for move, weight in EDITS for enabled in [setup.one_in(2)] if enabled for _ in range(weight)]
    ops = []
    for dice in rolls[: len(rolls) - setup.below(len(rolls) // 2 + 1)]:
        move = dice.pick(swarm) if swarm and history.live() and dice.below(5) >= 2 else Moves.decode
        for op in move(Moves(history, dice)):
            if isinstance(op, Load) and op.slot not in history.slots:
                continue
            verdict = judge(history, op)
            if capabilities.objection(history, op, verdict) or any(
                s.n_shifts > MOST_SHIFTS for s in verdict.after.seqs
            ):
                continue
            ops.append(op)
            if verdict.reason not in (NO_ROOM, DEEP_REWIND):  # a guess; if it is wrong, later steps only aim worse
                history = verdict.after
    return ops
