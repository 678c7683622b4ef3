"""Case files: JSON that a person can type."""

import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvcheck.cases.case import OPTION_NAMES, VERBATIM, Case, ContextOptions, ServerOptions, first_mistake
from kvcheck.cases.compact import Count, Unpacker, packed, repeats
from kvcheck.cases.decode import Decode
from kvcheck.cases.fields import Flag, Table, Text, lower_keys, read_fields, read_table
from kvcheck.cases.operation import KINDS, Operation
from kvcheck.cases.requests import Request, ServingOp
from kvcheck.cases.text_files import read_text, write_text
from kvcheck.errors import CaseError
from kvcheck.native.build import find_build
from kvengine import EngineError
from kvengine.ext import unknown

FORMAT = 1
MOST_OPS = MOST_TOKENS = 100_000
_SLIPS = {
    ("//", "/*", "#"): "it has no comments",
    ("True", "False", "None", "TRUE", "FALSE", "NULL"): "write true, false or null",
    ("'", "\u201c", "\u201d"): 'text takes plain "double quotes"',
}


@dataclass(frozen=True)
class _File:
    arch: Text
    ops: Annotated[list[Any], msgspec.Meta(max_length=MOST_OPS), f"a list of {MOST_OPS:,} operations at most"]
    format: Any = FORMAT
    model: Table = field(default_factory=dict)
    context: Table = field(default_factory=dict)
    self_replay: Flag = False
    strict: Flag = False
    exact: Flag = False


@dataclass(frozen=True)
class _Repeat:
    repeat: Count
    ops: Annotated[list[Any], "a list of operations"]


def save_case(case: Case, path: str | os.PathLike[str]) -> None:
    write_text(Path(path), format_case(case))


def load_case(path: str | os.PathLike[str], *, lib: str | os.PathLike[str] | None = None) -> Case:
    text = read_text(path)
    try:
        return parse_case(text, lib=lib)
    except CaseError as error:
        raise CaseError(f"{path}: {error}") from None


def format_case(case: Case) -> str:
    """The file's text, with one operation a line."""
    data = case_to_json(case)
    ops = ",\n".join(itertools.starmap(_lines, repeats(data.pop("ops"))))
    return json.dumps(data)[:-1] + f',\n "ops": [\n{ops}]}}\n'


def _lines(block: Sequence[Any], times: int) -> str:
    lines = ",\n    ".join(json.dumps(packed(op)) for op in block)
    return f"  {lines}" if times == 1 else f'  {{"repeat": {times}, "ops": [\n    {lines}]}}'


def parse_case(text: str, *, lib: str | os.PathLike[str] | None = None) -> Case:
    """From a file's text. The model must build, with the llama.cpp under `lib` if it needs one."""
    case = replace(parse_unbuilt(text), build=find_build(lib) if lib else None)
    try:
        case.build_model()
    except (EngineError, ValueError) as error:
        raise CaseError(str(error)) from None
    return case


def parse_unbuilt(text: str) -> Case:
    try:
        case = _case(json.loads(text, object_pairs_hook=lower_keys, parse_float=_whole_if_possible))
    except json.JSONDecodeError as error:
        raise CaseError(_syntax_message(error)) from None
    except RecursionError:
        raise CaseError("the JSON is nested too deeply") from None
    except (EngineError, ValueError) as error:
        raise CaseError(str(error)) from None
    if sum(map(_n_tokens, case.ops)) > MOST_TOKENS:
        raise CaseError(f"a case may have {MOST_TOKENS:,} tokens at most: the oracle keeps a record of each")
    if mistake := first_mistake(case):
        raise CaseError(mistake)
    return case


def _n_tokens(op: Operation) -> int:
    if isinstance(op, Request):
        return op.novel + len(op.prompt) + op.n * op.max_tokens
    return sum(len(feed.tokens) for feed in op.feeds) if isinstance(op, Decode) else 0


def case_to_json(case: Case) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "arch": case.arch,
        "model": dict(case.model),
        "context": case.context.changed(),
        **{flag: True for flag in ("self_replay", "strict", "exact") if getattr(case, flag)},
        "ops": [op_to_json(op) for op in case.ops],
    }


def op_to_json(op: Operation) -> dict[str, Any]:
    return {"op": op.name, **op.to_json()}


def require_format(data: Any, wanted: int) -> None:
    """Before anything else, as another format may have other keys."""
    if (given := read_table(data, "the file").get("format", wanted)) not in (wanted, str(wanted)):
        raise CaseError(f"the format is {given!r}; this version of kvcheck reads format {wanted}")


def _syntax_message(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos], error.doc[error.pos :]
    cause = next((hint for start, hint in _SLIPS.items() if after.startswith(start)), error.msg)
    if re.search(r",\s*$", before) and after.startswith(("]", "}")):
        cause, before = "no comma may follow the last item", before.rstrip()[:-1]
    start = before.rfind("\n") + 1
    left, right = before[start:][-50:], error.doc[len(before) :].partition("\n")[0][:50]
    place = f"line {before.count(chr(10)) + 1}, column {len(before) - start + 1}"
    return f"{place}: not valid JSON: {cause}\n    {(left + right).expandtabs(1)}\n    {' ' * len(left)}^"


def _case(data: Any) -> Case:
    require_format(data, FORMAT)
    file = read_fields(_File, data, "the case")
    if "arch" in file.model:
        raise CaseError('"arch" belongs beside "model", not inside it')
    ops = _operations(file.ops)
    if len(serving := {isinstance(op, ServingOp) for op in ops}) > 1:
        raise CaseError("a case has either requests to a server or calls of a library, not both")
    kind, names = (ServerOptions, None) if any(serving) else (ContextOptions, OPTION_NAMES)
    options = kind(**_lower_values(read_table(file.context, '"context"', names)))
    return Case(file.arch, ops, _lower_values(file.model), options, file.self_replay, file.strict, exact=file.exact)


def _operations(items: Sequence[Any]) -> tuple[Operation, ...]:
    ops: list[Operation] = []
    unpacker = Unpacker()
    for item in items:
        is_block = isinstance(item, dict) and "repeat" in item and "op" not in item
        block = read_fields(_Repeat, item, "a block that repeats") if is_block else _Repeat(1, [item])
        if len(ops) + block.repeat * len(block.ops) > MOST_OPS:
            raise CaseError(f"a case may have {MOST_OPS:,} operations at most, counting each repeat")
        unpacker.times = block.repeat
        ops += [_operation(number, op, unpacker) for number, op in enumerate(block.ops, len(ops) + 1)] * block.repeat
    return tuple(ops)


def read_operation(data: Any, unpacker: Unpacker | None = None) -> Operation:
    if "op" not in (fields := read_table(data, "an operation")):
        raise CaseError('an operation needs the key "op"')
    if (name := str(fields.pop("op")).strip().lower()) not in KINDS:
        raise CaseError(unknown("operation", name, KINDS))
    return KINDS[name].from_json(unpacker.unpacked(fields) if unpacker else fields)


def _operation(number: int, data: Any, unpacker: Unpacker) -> Operation:
    try:
        return read_operation(data, unpacker)
    except CaseError as error:
        raise CaseError(f"step {number}: {error}") from None


def _whole_if_possible(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _lower_values(data: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.strip().lower() if isinstance(v, str) and k not in VERBATIM else v for k, v in data.items()}
