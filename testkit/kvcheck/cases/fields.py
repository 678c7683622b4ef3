"""Checking what a person has typed against the fields of a dataclass.

Each field's type is `Annotated`, last, with the words that a message uses for it.
"""

import dataclasses
import json
from collections.abc import Collection
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from kvcheck.errors import CaseError
from kvengine.ext import unknown

T = TypeVar("T")

Number = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31), "a whole number of 32 bits"]
NumberOrNull = Annotated[Number | None, "a whole number of 32 bits or null"]
Flag = Annotated[bool, "true or false"]
Text = Annotated[str, "text"]
Table = Annotated[dict[str, Any], "a table of keys and values"]


def read_fields(kind: type[T], data: Any, what: str) -> T:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    table = read_table(data, what, fields)
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise CaseError(f'{what} needs the key "{name}"')
    return kind(**{name: read_value(value, fields[name].type, f'"{name}"') for name, value in table.items()})


def read_table(data: Any, what: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    table = lower_keys(read_value(data, Table, what).items())
    for key in table:
        if keys is not None and key not in keys:
            raise CaseError(unknown("key", key, keys))
    return table


def read_value(value: Any, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise CaseError(f"{what} must be {get_args(kind)[-1]}, not {json.dumps(value, default=str)[:40]}") from None


def lower_keys(pairs: Collection[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip().lower() in table:
            raise CaseError(f'the key "{key}" is given twice')
        table[key.strip().lower()] = value
    return table
