"""Drawing a serving case."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.cases.requests import ServingOp
from kvcheck.generate.choices import Choices
from kvcheck.generate.conversations import CONVERSATIONS, Sizes, with_room
from kvcheck.generate.far_models import far_hparams, is_too_dear
from kvcheck.generate.far_traffic import TURNS, Openings
from kvcheck.generate.prompts import Traffic
from kvcheck.generate.recipe import Recipe
from kvcheck.generate.serving_forms import Conversation
from kvcheck.models.building import hparam_draws
from kvcheck.protocols.serving import FarReaching, ServingTarget
from kvcheck.protocols.serving_setup import blank_case, options_of
from kvengine import ModelError

SHALLOW = {"n_layer": 1}
_MOST_WHERE_DEAR = 200
_MOST_ROOM = 768
"""Tokens. Each case ends with a request of the server's full size, which costs by the square of that."""


def draw_serving_case(target: ServingTarget, recipe: Recipe, choices: Choices) -> Case:
    blank = replace(blank_case(target, recipe.arch, recipe.fixed), strict=recipe.strict, self_replay=recipe.self_replay)
    if far := _far_case(target, blank, choices):
        return far
    if choices.turn() % 3 == 1:
        return _conversation_case(target, blank, choices)
    case = _with_options(target, _with_model(target, blank, choices), {}, choices)
    traffic = Traffic(model := case.build_model(), target.features(model, options_of(target, case)), choices)
    ops: list[ServingOp] = []
    choices.repeat(recipe.length, lambda each: ops.extend(traffic.move(each)))
    return replace(case, ops=tuple(ops))


def _conversation_case(target: ServingTarget, blank: Case, choices: Choices) -> Case:
    """Half of them leave the server its default options. Most have room to spare, so that nothing is evicted."""
    case = blank if choices.one_in(2) else _with_options(target, blank, {}, choices)
    sizes = Sizes(choices.pick((5, 24, 24, 80, 80, 150, 600)), choices.pick((2, 5, 12, 40)), choices.pick((1, 3, 9)))
    model = case.build_model()
    if is_too_dear(sizes.longest, model, blank.self_replay):
        sizes = sizes.within(_MOST_WHERE_DEAR)
    n_tokens = max(min(choices.pick((1, 4, 4)) * sizes.longest, _MOST_ROOM), sizes.longest)
    case = with_room(target, case, n_tokens, blank.context.changed())
    talk = Conversation(target.features(model, options_of(target, case)), model.n_vocab, choices.below(10_000))
    for _ in range(1 if sizes.longest > _MOST_WHERE_DEAR else 2):
        choices.pick([*CONVERSATIONS.values()])(talk, sizes.within(talk.features.capacity))
    return replace(case, ops=tuple(talk.ops))


def _far_case(target: ServingTarget, blank: Case, choices: Choices) -> Case | None:
    """None if it is the turn of a small case, or the target cannot go that way."""
    if choices.turn() % 100 not in TURNS or not isinstance(target, FarReaching):
        return None
    (direction, least, most), model = TURNS[choices.turn() % 100], blank.build_model()
    if is_too_dear(most, model, blank.self_replay):
        return None
    n_tokens, n_requests = direction.room(size := choices.size(least, most))
    hparams = far_hparams(model, blank.model, n_tokens, target.features(model, options_of(target, blank)).arithmetic)
    try:
        model = (case := replace(blank, model={**hparams, **blank.model})).build_model()
    except ModelError:  # these values do not suit the given ones
        return None
    case = _with_options(target, case, target.far_options(model, n_tokens, n_requests), choices)
    traffic = Openings(model, target.features(model, options_of(target, case)), choices)
    ops = [*direction.opening(traffic, size), *(op for _ in range(3) for op in traffic.move(choices))]
    return replace(case, ops=tuple(ops))


def _with_options(target: ServingTarget, case: Case, instead: Mapping[str, Sequence[Any]], choices: Choices) -> Case:
    menu = target.options(case.build_model()).items()
    drawn = {name: value for name, values in menu if (value := choices.pick(instead.get(name, values))) != values[0]}
    return replace(case, context=ServerOptions(**drawn | case.context.changed()))


def _with_model(target: ServingTarget, blank: Case, choices: Choices) -> Case:
    """A server's own code seldom depends on a model's shape, except where it shifts keys: on one layer, for us."""
    menu = hparam_draws(blank.build_model())
    shallow = bool(menu) and choices.one_in(2) and widens(target, blank, SHALLOW)
    drawn = {name: choices.pick(values) for name, values in menu.items() if shallow or choices.one_in(5)}
    drawn = {name: value for name, value in drawn.items() if value != menu[name][0]}
    with contextlib.suppress(ModelError):  # the drawn values may not suit the given ones
        (case := replace(blank, model={**drawn, **(SHALLOW if shallow else {}), **blank.model})).build_model()
        return case
    return blank


def widens(target: ServingTarget, case: Case, hparams: Mapping[str, int]) -> bool:
    """Whether these let some further option vary, and leave the kind of memory as it is."""
    try:
        model, usual = replace(case, model={**hparams, **case.model}).build_model(), case.build_model()
    except ModelError:
        return False
    menu, usual_menu = target.options(model), target.options(usual)
    widens = any(len(values) > len(usual_menu.get(name, ())) == 1 for name, values in menu.items())
    return widens and model.memory_spec.kind == usual.memory_spec.kind
