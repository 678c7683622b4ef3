"""A target's arguments: the keywords of its constructor, read as their annotations say."""

import contextlib
import enum
import inspect
import os
import types
import typing
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from kvcheck.errors import UsageError

_SORTS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def parameters_of(target: object) -> dict[str, Parameter]:
    """An object that is made already has none."""
    parameters = inspect.signature(target).parameters if isinstance(target, type) else {}
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return {name: each for name, each in parameters.items() if each.kind in named}


def converted(target: type[Any], name: str, value: Any) -> Any:
    """Text from a command line and a value from Python are held to the same type."""
    default = parameters_of(target)[name].default
    untyped = Any if default in (None, Parameter.empty) else type(default)
    annotation = typing.get_type_hints(target.__init__).get(name, untyped)
    is_union = get_origin(annotation) in (typing.Union, types.UnionType)
    members = get_args(annotation) if is_union else (annotation,)
    for member in members:
        with contextlib.suppress(msgspec.ValidationError):
            return _as(member, value)
    sorts = " or ".join(_described(member) for member in members if member is not type(None))
    raise UsageError(f"{name} must be {sorts}, not {value!r}")


def _as(annotation: Any, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and get_origin(annotation) in (list, tuple, Sequence):
        value = [item.strip() for item in value.split(",")]
    return msgspec.convert(value, annotation, strict=False, dec_hook=_as_path)


def _as_path(annotation: type, value: Any) -> Any:
    """For the types that msgspec does not know. It refuses a result of the wrong one."""
    return Path(value).expanduser() if annotation is Path and isinstance(value, str) else value


def _described(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(map(str, get_args(annotation)))}"
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return f"one of {', '.join(str(each.value) for each in annotation)}"
    return _SORTS.get(annotation) or f"of the type {inspect.formatannotation(annotation)}"
