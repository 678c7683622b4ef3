"""`kvcheck targets`."""

import dataclasses
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from inspect import Parameter

from kvcheck.commands import PASSED
from kvcheck.errors import UsageError, printable
from kvcheck.levels import level_of
from kvcheck.protocols.declarations import declared, devices_of, version_of
from kvcheck.registry.arguments import parameters_of
from kvcheck.registry.choice import choose
from kvcheck.registry.entry_points import imported, loading, registered
from kvcheck.report.columns import aligned


@dataclass(frozen=True)
class _Listed:
    name: str
    level: str = ""
    arguments: Sequence[str] = ()
    devices: Sequence[str] = ()
    releases: Sequence[str] = ()
    version: str = ""
    install: str = ""
    trouble: str = ""
    """Why there is no version, or no list of devices."""


def main(*, as_json: bool) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        listed = [_with_its_devices(_listed(name), apart) for name in registered()]
    if as_json:
        print(json.dumps([dataclasses.asdict(each) for each in listed], indent=2))
        return PASSED
    rows: list[tuple[str, ...]] = [("target", "level", "arguments", "devices", "here")]
    for each in listed:
        lists = (", ".join(words) or "-" for words in (each.arguments, each.devices))
        here = each.version or (f"missing: {each.install}" if each.install else each.trouble.splitlines()[0])
        rows.append((each.name, each.level or "-", *lists, here))
    print(printable(aligned(rows)))
    return PASSED


def _listed(name: str) -> _Listed:
    choice, row = choose(name), _Listed(name)
    try:
        with loading(name):
            found = imported(name, choice.reference)
            says, arguments = declared(found), [*map(_shown, parameters_of(found).values())]
            row = _Listed(name, level_of(found).name, arguments, says.devices, says.releases, install=says.install)
            return replace(row, version=version_of(choice.make()))
    except UsageError as error:
        return replace(row, trouble=str(error))


def _with_its_devices(row: _Listed, apart: Executor) -> _Listed:
    """Another process asks for those that depend on the machine, since that starts the engine and its driver."""
    if row.devices or not row.version:
        return row
    try:
        return replace(row, devices=apart.submit(_devices, row.name).result())
    except (UsageError, BrokenExecutor) as error:
        return replace(row, trouble=f"its devices cannot be listed: {error}")


def _devices(name: str) -> Sequence[str]:
    with loading(name):
        return devices_of(choose(name).make())


def _shown(parameter: Parameter) -> str:
    return parameter.name if parameter.default in (None, Parameter.empty) else f"{parameter.name}={parameter.default}"
