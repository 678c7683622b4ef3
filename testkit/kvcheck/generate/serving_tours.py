"""A server's short cases: their set-ups, their prepared states, and how a tour of them is laid out."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.generate.covering import Covering, other_models
from kvcheck.generate.serving_cases import SHALLOW, widens
from kvcheck.generate.serving_forms import FORMS, MAIN_FORMS, VARIANTS, WITH_TIERS, Conversation
from kvcheck.generate.tours import Layout, Leg, Tour, alone, in_pairs
from kvcheck.protocols.declarations import declared
from kvcheck.protocols.serving import ServingTarget
from kvcheck.protocols.serving_setup import options_of

SHORT, LONG = "a short prompt", "a prompt past a block and a window"
_PAIRS_IN_A_TOUR = 22
_ROUNDING = ("cache_type", "cache_type_v", "flash_attn")
"""These keep their usual values, since rounding would hide what the others do."""


def serving_tours(target: ServingTarget, blank: Case, fixed: Mapping[str, Any]) -> Iterator[Tour]:
    """Each form alone comes first. `blank` has the `fixed` settings."""
    covering = Covering(usual := options_of(target, blank))
    given = {name: usual[name] for name in usual if name in (*fixed, *_ROUNDING, *declared(target).slow_options)}
    shallow = replace(blank, model={**SHALLOW, **blank.model})
    others = [*other_models(shallow)][:2] if widens(target, blank, SHALLOW) else []
    n_setups = min(declared(target).examples // 3, 8)  # a slow server has few cases of any stage
    setups = [blank]
    for model in itertools.islice(itertools.cycle((blank, *others)), n_setups):
        menu = target.options(model.build_model())
        chosen = {name: value for name, value in covering.choose(menu, given).items() if value != menu[name][0]}
        setups.append(replace(model, context=ServerOptions(**chosen | blank.context.changed())))
    distinct = [setup for i, setup in enumerate(setups) if setup not in setups[:i]]
    for setup, state in zip(distinct, itertools.cycle((LONG, SHORT))):
        yield from Tour(setup, state, (*alone([*MAIN_FORMS, *VARIANTS]),)).in_parts()
    for tier in target.features(blank.build_model(), usual).tiers:
        setup = replace(blank, context=ServerOptions(**{**tier, **blank.context.changed()}))
        yield from Tour(setup, LONG, (*alone(WITH_TIERS),)).in_parts(1)
    yield from Tour(blank, LONG, (*in_pairs(MAIN_FORMS),)).in_parts(_PAIRS_IN_A_TOUR)


def lay_out_serving(target: ServingTarget, tour: Tour) -> Layout:
    """All legs go on from one prompt. A request shows by itself what was reused, so none needs to follow them."""
    model = tour.setup.build_model()
    features = target.features(model, options_of(target, tour.setup))
    edges = [*features.edges, *(window.size for window in model.memory_spec.windows), 16]
    length = max((edge + 3 for edge in edges if edge + 3 <= features.capacity // 2), default=features.capacity // 2)
    talk = Conversation(features, model.n_vocab)
    talk.ask(talk.other(min(length, 5) if tour.state == SHORT else length))
    start, n_opening = (talk.prompt, talk.answered), len(talk.ops)
    ends: list[tuple[Leg, int]] = []
    for leg in tour.legs:
        (talk.prompt, talk.answered), n_ops = start, len(talk.ops)
        for name in leg:
            FORMS[name](talk)
        if len(talk.ops) == n_ops or any(map(features.objection, talk.ops[n_ops:])):
            del talk.ops[n_ops:]
        else:
            ends.append((leg, len(talk.ops)))
    return Layout(replace(tour.setup, ops=tuple(talk.ops)), ends, n_opening).without(tour.without)
