"""Case files: JSON that a person can type."""

import dataclasses
import json
import os
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kvcheck.cases.case import OPTION_NAMES, PATH_SETTINGS, Case, ContextOptions
from kvcheck.cases.ops import OPS, Decode, Feed, Load, Op, Save
from kvcheck.cases.text_files import read_text
from kvcheck.errors import CaseError
from kvengine import EngineError
from kvengine.ext import staged, unknown

FORMAT = 1
MOST_OPS = MOST_TOKENS = 100_000
_LARGEST = 2**31 - 1


def save_case(case: Case, path: str | os.PathLike[str]) -> None:
    with staged(Path(path)) as draft:
        draft.write_text(format_case(case), encoding="utf-8")


def load_case(path: str | os.PathLike[str]) -> Case:
    text = read_text(path)
    try:
        return parse_case(text)
    except CaseError as error:
        raise CaseError(f"{path}: {error}") from None


def format_case(case: Case) -> str:
    """The file's text, with one operation a line."""
    data = case_to_json(case)
    ops = ",\n".join(f"  {json.dumps(op)}" for op in data.pop("ops"))
    return json.dumps(data)[:-1] + f',\n "ops": [\n{ops}]}}\n'


def parse_case(text: str) -> Case:
    """From a file's text. The model must build and the slots must be saved."""
    try:
        case = case_from_json(json.loads(text, object_pairs_hook=_lower_keys, parse_float=_whole_if_possible))
        case.build_model()
    except json.JSONDecodeError as error:
        raise CaseError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise CaseError("the JSON is nested too deeply") from None
    except (EngineError, ValueError) as error:
        raise CaseError(str(error)) from None
    if sum(len(feed.tokens) for op in case.ops if isinstance(op, Decode) for feed in op.feeds) > MOST_TOKENS:
        raise CaseError(f"a case may have {MOST_TOKENS:,} tokens at most: the oracle keeps a record of each")
    saved = set()
    for number, op in enumerate(case.ops, 1):
        if isinstance(op, Save):
            saved.add(op.slot)
        elif isinstance(op, Load) and op.slot not in saved:
            raise CaseError(f"step {number} loads slot {op.slot}, which no earlier step saves")
    return case


def case_to_json(case: Case) -> dict[str, Any]:
    ops = [op_to_json(op) for op in case.ops]
    return {
        "format": FORMAT,
        "arch": case.arch,
        "model": dict(case.model),
        "context": case.context.changed(),
        **{flag: True for flag in ("self_replay", "strict") if getattr(case, flag)},
        "ops": ops,
    }


def case_from_json(data: Any) -> Case:
    if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
        raise CaseError(f"the format is {data['format']!r}; this version of kvcheck reads format {FORMAT}")
    data = _object(
        data,
        "the case",
        ("format", "arch", "model", "context", "self_replay", "strict", "ops"),
        required=("arch", "ops"),
    )
    if not isinstance(data["arch"], str) or not isinstance(data["ops"], list):
        raise CaseError('"arch" must be a name and "ops" a list')
    if len(data["ops"]) > MOST_OPS:
        raise CaseError(f"a case may have {MOST_OPS:,} operations at most")
    ops = []
    for number, op in enumerate(data["ops"], 1):
        try:
            ops.append(op_from_json(op))
        except CaseError as error:
            raise CaseError(f"step {number}: {error}") from None
    model = _object(data.get("model", {}), '"model"', None)
    if "arch" in model:
        raise CaseError('"arch" belongs beside "model", not inside it')
    context = _object(data.get("context", {}), '"context"', OPTION_NAMES)
    options = ContextOptions(**_lower_values(context))
    return Case(
        data["arch"], tuple(ops), _lower_values(model), options, _flag(data, "self_replay"), _flag(data, "strict")
    )


def op_to_json(op: Op) -> dict[str, Any]:
    data = {f.name: getattr(op, f.name) for f in dataclasses.fields(op) if getattr(op, f.name) != f.default}
    if isinstance(op, Decode):
        feeds = {",".join(map(str, feed.seqs)): feed for feed in data.pop("feeds")}
        starts = {key: feed.start for key, feed in feeds.items() if feed.start is not None}
        tokens = {key: list(feed.tokens) for key, feed in feeds.items()}
        data = {"tokens": tokens, **({"start": starts} if starts else {}), **data}
    return {"op": op.name, **data, **({"slot": op.slot} if isinstance(op, Save | Load) else {})}


def op_from_json(data: Any) -> Op:
    name = str(_object(data, "an operation", None, required=("op",))["op"]).strip().lower()
    if name not in OPS:
        raise CaseError(unknown("operation", data["op"], OPS))
    if name == Decode.name:
        return _decode_from_json(data)
    fields = dataclasses.fields(OPS[name])
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    _object(data, name, ("op", *(field.name for field in fields)), required=required)
    values: dict[str, Any] = {
        field.name: _number(data[field.name], f'"{field.name}"', nullable=type(None) in typing.get_args(field.type))
        for field in fields
        if field.name in data
    }
    if values.get("cut", 0) < 0:
        raise CaseError('"cut" is a number of bytes, and cannot be negative')
    return OPS[name](**values)


def _decode_from_json(data: dict[str, Any]) -> Decode:
    _object(data, "decode", ("op", "tokens", "start", "logits", "interleave"), required=("tokens",))
    runs = _object(data["tokens"], '"tokens"', None)
    starts = _object(data.get("start", {}), '"start"', runs)
    feeds = []
    for key, tokens in runs.items():
        try:
            seqs = tuple(dict.fromkeys(_number(int(seq), "a sequence id") for seq in key.split(",")))
        except ValueError:
            raise CaseError(f'the keys of "tokens" are sequence ids, as in "0" or "0,1", not {key!r}') from None
        if not isinstance(tokens, list) or not tokens:
            raise CaseError(f"sequence {key} needs a list of one or more tokens")
        start = _number(starts.get(key), '"start"', nullable=True)
        feeds.append(Feed(seqs, tuple(_number(token, "a token") for token in tokens), start))
    logits: Any = str(data.get("logits", "all")).lower()
    if logits not in ("all", "last", "none"):
        raise CaseError(unknown('"logits"', logits, ("all", "last", "none")))
    if not feeds or len({feed.seqs for feed in feeds}) < len(feeds):
        raise CaseError('"tokens" needs one or more keys, each for different sequences')
    return Decode(tuple(feeds), logits, _flag(data, "interleave"))


def _flag(data: Mapping[str, Any], key: str) -> bool:
    if not isinstance(value := data.get(key, False), bool):
        raise CaseError(f'"{key}" must be true or false, not {value!r}')
    return value


def _object(data: Any, what: str, keys: Collection[str] | None, required: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise CaseError(f"{what} must be a JSON object, not {json.dumps(data)[:40]}")
    for key in data:
        if keys is not None and key not in keys:
            raise CaseError(f"in {what}: {unknown('key', key, keys)}")
    for key in required:
        if key not in data:
            raise CaseError(f'{what} needs the key "{key}"')
    return data


def _number(value: Any, what: str, *, nullable: bool = False) -> Any:
    if not (value is None and nullable) and (type(value) is not int or abs(value) > _LARGEST):
        raise CaseError(
            f"{what} must be a whole number of 32 bits{' or null' * nullable}, not {json.dumps(value)[:40]}"
        )
    return value


def _whole_if_possible(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip().lower() in data:
            raise CaseError(f'the key "{key}" is given twice')
        data[key.strip().lower()] = value
    return data


def _lower_values(data: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.strip().lower() if isinstance(v, str) and k not in PATH_SETTINGS else v for k, v in data.items()}
