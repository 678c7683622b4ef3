"""A case on other architectures, to see whether a new one has only inherited its fault."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.errors import UsageError
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.models.building import hparam_draws
from kvengine import EngineError

_ELDERS = {"kv": "llama", "iswa": "gemma3", "recurrent": "mamba2", "hybrid": "granitehybrid"}
"""By their kind of memory: architectures that nearly every build has."""


def carried_cases(case: Case, target: object) -> Iterator[Case]:
    """The same kind of memory comes first. Each gets the hyperparameters that it shares with the case's model."""
    model = case.build_model()
    values = {**vars(getattr(model, "hparams", case)), **case.model}
    for kind in sorted(_ELDERS, key=lambda kind: kind != model.memory_spec.kind):
        carried = None
        with contextlib.suppress(UsageError, EngineError):
            blank = level_of(target).survey(target, Recipe(_ELDERS[kind])).blank
            draws = hparam_draws(blank.build_model())
            shared = {name: values[name] for name, drawn in draws.items() if values.get(name) in drawn}
            replace(blank, model=shared | dict(blank.model)).build_model()
            carried = replace(case, arch=blank.arch, model=shared | dict(blank.model))
        if carried and carried.arch != model.arch:
            yield carried
