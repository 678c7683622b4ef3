"""Fitting a user's settings to a server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.cache_types import CACHE_TYPES
from kvcheck.cases.case import PATH_SETTINGS, Case, ServerOptions
from kvcheck.cases.requests import Request
from kvcheck.errors import Unsupported, UsageError
from kvcheck.protocols.serving import Drawn, Options, ServingTarget
from kvcheck.protocols.setup import sizes_to_take, suited
from kvengine import MemoryOptions
from kvengine.ext import unknown

_TYPES = {"cache_type": CACHE_TYPES, "cache_type_v": (None, *CACHE_TYPES)}
_SWITCHED = {"adapter", "images"}
_LIMITS = {
    **MemoryOptions.LIMITS,
    "n_batch": MemoryOptions.LIMITS["n_ctx"],
    "n_draft": MemoryOptions.LIMITS["n_rollback"],
}


def with_settings(target: ServingTarget, case: Case, settings: Mapping[str, Any]) -> Case:
    """Those that the server has are its options, and the others are hyperparameters."""
    source = {name: value for name, value in settings.items() if name in (*PATH_SETTINGS, "format")}
    names = target.options(suited(replace(case, model={**case.model, **source}), target).build_model())
    hparams = {name: value for name, value in settings.items() if name not in names}
    options = {name: value for name, value in settings.items() if name in names}
    context = ServerOptions(**case.context.changed() | options)
    return suited(replace(case, model={**case.model, **hparams}, context=context), target)


def blank_case(target: ServingTarget, arch: str, settings: Mapping[str, Any]) -> Case:
    """With no operations, and the hyperparameters that the target hard-codes. Raises if a setting is not valid."""
    case = with_settings(target, Case(arch, (), context=ServerOptions()), settings)
    sizes = sizes_to_take(case.build_model(), case.context.changed(), target.options(case.build_model()))
    model = (case := replace(case, model={**sizes, **case.model})).build_model()
    pins = {**getattr(model, "pins", {}), **target.features(model, options_of(target, case)).hparams}
    return case if "path" in case.model else replace(case, model={**pins, **case.model})


def options_of(target: ServingTarget, case: Case) -> Options:
    """The case's own, and the defaults of the rest."""
    menu, given = target.options(case.build_model()), case.context.changed()
    for name, value in given.items():
        if name not in menu:
            raise Unsupported(unknown(f"{target.name} option", name, menu))
        values = _TYPES.get(name, menu[name])
        _check(name, value, (*values, *values.others) if isinstance(values, Drawn) else values)
    options = {name: values[0] for name, values in menu.items()} | given
    if fields := {name for op in case.ops if isinstance(op, Request) for name in op.extras()} & _SWITCHED:
        switches = target.features(case.build_model(), options).switches
        options |= {switches[name]: True for name in fields & switches.keys()} | given
    return options


def _check(name: str, value: Any, drawn: Sequence[Any]) -> None:
    """A value must be of the sort that is drawn, if any is."""
    sorts = {type(each) for each in drawn}
    least, most = 0 if 0 in drawn else 1, _LIMITS.get(name, 2**31 - 1)
    if sorts == {type(None)} or (value is None and None in drawn):
        return
    if str in sorts and value not in drawn:
        raise UsageError(unknown(name, value, ["null" if each is None else each for each in dict.fromkeys(drawn)]))
    if bool in sorts and type(value) is not bool:
        raise UsageError(f"{name} must be true or false, not {value!r}")
    if sorts & {int, float} and (type(value) not in sorts & {float} | {int} or not least <= value <= most):
        sort = "number" if float in sorts else "whole number"
        raise UsageError(f"{name} must be a {sort} from {least} to {most:,}, not {value!r}")
