"""Drawing a serving case."""

import contextlib
from dataclasses import replace

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.cases.requests import ServingOp
from kvcheck.generate.choices import Choices
from kvcheck.generate.prompts import Traffic
from kvcheck.generate.recipe import Recipe
from kvcheck.models.catalogue import hparam_draws
from kvcheck.targets.serving.protocol import ServingTarget
from kvcheck.targets.serving.setup import blank_case, options_of
from kvengine import ModelError


def draw_serving_case(target: ServingTarget, recipe: Recipe, choices: Choices) -> Case:
    blank = replace(blank_case(target, recipe.arch, recipe.fixed), strict=recipe.strict, self_replay=recipe.self_replay)
    case = _with_model(target, blank, choices)
    menu = target.options(model := case.build_model())
    drawn = {name: value for name, values in menu.items() if (value := choices.pick(values)) != values[0]}
    case = replace(case, context=ServerOptions(**drawn | blank.context.changed()))
    traffic = Traffic(model, target.features(model, options_of(target, case)), choices)
    ops: list[ServingOp] = []
    choices.repeat(recipe.length, lambda each: ops.extend(traffic.move(each)))
    return replace(case, ops=tuple(ops))


def _with_model(target: ServingTarget, blank: Case, choices: Choices) -> Case:
    usual = blank.build_model()
    menu = hparam_draws(usual)
    drawn = {name: choices.pick(values[1:]) for name, values in menu.items() if choices.one_in(3)}
    with contextlib.suppress(ModelError):  # the drawn values may not suit the given ones
        # A server may have options that are exact on one layer alone.
        shallow = replace(blank, model={**drawn, "n_layer": 1, **blank.model})
        if menu and choices.one_in(3) and _is_wider(target, shallow, blank):
            return shallow
    with contextlib.suppress(ModelError):
        (case := replace(blank, model={**drawn, **blank.model})).build_model()
        return case
    return blank


def _is_wider(target: ServingTarget, case: Case, other: Case) -> bool:
    """Whether its model, with the same kind of memory, lets some option vary that the other's does not."""
    model, usual = case.build_model(), other.build_model()
    menu, usual_menu = target.options(model), target.options(usual)
    widens = any(len(values) > len(usual_menu.get(name, ())) == 1 for name, values in menu.items())
    return widens and model.memory_spec.kind == usual.memory_spec.kind
