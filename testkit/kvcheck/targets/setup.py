"""Fitting a user's settings, and the options to draw, to a target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import OPTION_NAMES, Case, ContextOptions, ServerOptions, split_settings
from kvcheck.errors import UsageError
from kvcheck.models.catalogue import AnyModel, is_trained, settings_for
from kvcheck.native.build import Build
from kvcheck.targets.protocol import Capabilities, Target
from kvengine.ext import unknown


def build_of(target: object) -> Build | None:
    return build if isinstance(build := getattr(target, "build", None), Build) else None


def format_of(target: object) -> str | None:
    return getattr(target, "model_format", None)


def suited(case: Case, target: object) -> Case:
    """With the target's llama.cpp build, and the form of a long-tail model that it loads."""
    model = settings_for(case.arch, case.model, format_of(target))
    return replace(case, model=model, build=build_of(target) or case.build)


def with_settings(target: Target, case: Case, settings: Mapping[str, Any]) -> Case:
    if isinstance(case.context, ServerOptions):
        raise UsageError(f"the case is for a server, and {target.name} is a memory; choose another --target")
    hparams, options = split_settings(settings)
    return replace(case, model={**case.model, **hparams}, context=replace(case.context, **options))


def blank_case(target: Target, arch: str, settings: Mapping[str, Any]) -> Case:
    """With no operations, and the hyperparameters that the target hard-codes. Raises if a setting is not valid."""
    hparams, options = split_settings(settings)
    case = suited(Case(arch, (), hparams, ContextOptions(**options)), target)
    capabilities: object = target.capabilities(case.build_model(), case.context)
    if not isinstance(capabilities, Capabilities):
        raise UsageError(f"the adapter's capabilities must return a kvcheck.Capabilities, not {capabilities!r:.80}")
    pins = capabilities.hparams
    return case if "path" in hparams else replace(case, model={**pins, **case.model})


def option_draws(target: Target, model: AnyModel) -> Mapping[str, Sequence[Any]]:
    """The values that each context option is drawn from."""
    menu = target.capabilities(model, ContextOptions()).options
    if stray := [name for name in menu if name not in OPTION_NAMES]:
        raise UsageError(f"in the adapter's Capabilities(options=...): {unknown('option', stray[0], OPTION_NAMES)}")
    if is_trained(model) and "cache_type" in menu:  # on such weights, q8_0 rounding is as large as a fault
        return {**menu, "cache_type": [name for name in menu["cache_type"] if name != "q8_0"] or ["f32"]}
    return menu
