"""Fitting a user's settings, and the options to draw, to a target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.cache_types import FINE, is_quantised
from kvcheck.cases.case import OPTION_NAMES, Case, ContextOptions, split_settings
from kvcheck.errors import UsageError
from kvcheck.models.building import settings_for, sizes_for
from kvcheck.models.protocol import AnyModel, is_trained
from kvcheck.protocols.declarations import declared
from kvcheck.protocols.memory import Capabilities, Target
from kvengine.ext import unknown

_TYPES = ("cache_type", "cache_type_v")


def suited(case: Case, target: object) -> Case:
    """With the target's llama.cpp build, and the form of a long-tail model that it loads."""
    declarations = declared(target)
    model = settings_for(case.arch, case.model, declarations.model_format)
    return replace(case, model=model, build=declarations.build or case.build)


def with_settings(target: Target, case: Case, settings: Mapping[str, Any]) -> Case:
    hparams, options = split_settings(settings)
    return replace(case, model={**case.model, **hparams}, context=replace(case.memory_options, **options))


def blank_case(target: Target, arch: str, settings: Mapping[str, Any]) -> Case:
    """With no operations, and the hyperparameters that the target hard-codes. Raises if a setting is not valid."""
    hparams, options = split_settings(settings)
    case = suited(Case(arch, (), hparams, ContextOptions(**options)), target)
    capabilities: object = target.capabilities(case.build_model(), case.memory_options)
    if not isinstance(capabilities, Capabilities):
        raise UsageError(f"the adapter's capabilities must return a kvcheck.Capabilities, not {capabilities!r:.80}")
    pins = {**getattr(case.build_model(), "pins", {}), **capabilities.hparams}
    return case if "path" in hparams else replace(case, model={**pins, **case.model})


def option_draws(target: Target, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """The values that each context option is drawn from."""
    menu = target.capabilities(model, ContextOptions()).options
    if stray := [name for name in menu if name not in OPTION_NAMES]:
        raise UsageError(f"in the adapter's Capabilities(options=...): {unknown('option', stray[0], OPTION_NAMES)}")
    if is_trained(model):  # on such weights, coarser rounding is as large as a fault
        fine = {name: [each for each in menu[name] if each in (None, *FINE)] for name in _TYPES if name in menu}
        return {**menu, **{name: values or ["f32"] for name, values in fine.items()}}
    return menu


def sizes_to_take(model: AnyModel, given: Mapping[str, Any], menu: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Settings with which a tiny model takes those of the given options that are not drawn for it as it is."""
    lacking = {name: value for name, value in given.items() if value not in menu.get(name, [value])}
    if any(is_quantised(lacking.get(name)) for name in _TYPES):
        lacking["cache_type"] = "q8_0"  # all have blocks of its size
    return sizes_for(model, lacking)
