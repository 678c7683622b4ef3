"""Turning bytes into a case, by stepping the history. No arithmetic is done, and workers need no Hypothesis."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from kvcheck.cases.case import OPTION_NAMES, Case, ContextOptions, split_settings
from kvcheck.cases.ops import Load, Op
from kvcheck.errors import UsageError
from kvcheck.fuzz.dice import N_BYTES, Dice
from kvcheck.fuzz.workloads import EDITS, Workloads
from kvcheck.models.catalogue import AnyModel, build_model, hparam_draws, is_trained
from kvcheck.oracle.contract import DEEP_REWIND, NO_ROOM, judge
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import MOST_SHIFTS
from kvcheck.targets.protocol import Capabilities, Target
from kvengine import ModelError, OptionError
from kvengine.ext import unknown


@dataclasses.dataclass(frozen=True)
class CaseMaker:
    """Turns drawn bytes into a case that is inside the target's preconditions."""

    target: Target
    arch: str
    fixed: Mapping[str, Any]
    strict: bool = False
    self_replay: bool = False

    def __call__(self, entropy: bytes) -> Case:
        setup, *rolls = (Dice(entropy[i : i + N_BYTES]) for i in range(0, len(entropy), N_BYTES))
        hparams, given = split_settings(self.fixed)
        hparams = _hparams(self.arch, hparams, setup)
        model = build_model(self.arch, hparams)
        menu = option_draws(self.target, model)
        try:
            options = ContextOptions(**{name: setup.pick(values) for name, values in menu.items()} | given)
        except OptionError as error:
            if not given:
                raise UsageError(f"in the adapter's Capabilities(options=...): {error}") from None
            options = ContextOptions(**given)  # the drawn values do not suit the given ones
        ops = _ops(History.empty(model, options), self.target.capabilities(model, options), self.strict, setup, rolls)
        return Case(self.arch, tuple(ops), hparams, options, self.self_replay, self.strict)


def option_draws(target: Target, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """The values that each context option is drawn from."""
    menu = target.capabilities(model, ContextOptions()).options
    if stray := [name for name in menu if name not in OPTION_NAMES]:
        raise UsageError(f"in the adapter's Capabilities(options=...): {unknown('option', stray[0], OPTION_NAMES)}")
    if is_trained(model) and "cache_type" in menu:  # on such weights, q8_0 rounding is as large as a fault
        return {**menu, "cache_type": [name for name in menu["cache_type"] if name != "q8_0"] or ["f32"]}
    return menu


def _hparams(arch: str, given: Mapping[str, Any], dice: Dice) -> dict[str, Any]:
    menu = hparam_draws(arch, given)
    drawn = {name: dice.pick(values[1:]) for name, values in menu.items() if dice.one_in(3)}
    try:
        build_model(arch, {**drawn, **given})
    except ModelError:  # the drawn values do not suit the given ones
        return dict(given)
    return {**drawn, **given}


def _ops(history: History, capabilities: Capabilities, strict: bool, setup: Dice, rolls: Sequence[Dice]) -> list[Op]:
    # Swarm testing: a case with only some kinds of edit piles them up, and gets where an even mix does not.
    swarm = [move for move, weight in EDITS for enabled in [setup.one_in(2)] if enabled for _ in range(weight)]
    ops = []
    for dice in rolls[: len(rolls) - setup.below(len(rolls) // 2 + 1)]:
        move = dice.pick(swarm) if swarm and history.live() and dice.below(5) >= 2 else Workloads.decode
        for op in move(Workloads(history, dice)):
            if isinstance(op, Load) and op.slot not in history.slots:
                continue
            verdict = judge(history, op)
            if capabilities.objection(history, op, verdict, strict=strict) or any(
                s.n_shifts > MOST_SHIFTS for s in verdict.after.seqs
            ):
                continue
            ops.append(op)
            if verdict.reason not in (NO_ROOM, DEEP_REWIND):  # a guess; if it is wrong, later steps only aim worse
                history = verdict.after
    return ops
