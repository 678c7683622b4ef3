"""Refusing a known entry that no failure could ever match, since its author believes that it does."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from kvcheck.cases.case import OPTION_NAMES, Case, ContextOptions, ServerOptions
from kvcheck.errors import UsageError
from kvcheck.findings.patterns import Pattern, lower_bound
from kvcheck.levels import MEMORY, level_of
from kvcheck.models import long_tail
from kvcheck.models.names import same_architecture
from kvcheck.models.promoted import PROMOTED
from kvcheck.protocols.declarations import declared
from kvcheck.protocols.memory import Target
from kvcheck.registry.entry_points import imported, registered
from kvcheck.running.states import USUAL_EVENTS, RareState, State
from kvengine import EngineError
from kvengine.ext import MemoryKind, Source, architectures, unknown


def require_matchable(
    name: str, archs: Sequence[str], pattern: Pattern, case: Case | None, target: Target | None
) -> None:
    """`name` is that of the entry's target, and `target` is given if that is the one which runs."""
    if target is None and name not in registered():
        _require_no_slip("target", name, registered())
    for arch in archs:
        _require_architecture(arch, target)
    if _is_of_a_memory(name, case, target):  # a server names its own options and states
        for state in pattern.reached - {*State}:
            raise UsageError(unknown("state", state, State))
        for setting, values in pattern.when.items():
            if values == []:
                raise UsageError(f'in "when": {setting} needs a value')
            for value in values if isinstance(values, list) else [values]:
                _require_setting(setting, value if (bound := lower_bound(value)) is None else bound + 1, archs)
    else:
        for state in pattern.reached - {*USUAL_EVENTS, *RareState}:
            _require_no_slip("state", state, {*USUAL_EVENTS, *RareState}, likeness=0.7)


def _is_of_a_memory(name: str, case: Case | None, target: Target | None) -> bool:
    with contextlib.suppress(KeyError, UsageError):  # one that is not to be had here is told by its case
        return level_of(target or imported(name, registered()[name])) is MEMORY
    return not (case and isinstance(case.context, ServerOptions))


def _require_no_slip(what: str, word: str, choices: Collection[str], *, likeness: float = 0.8) -> None:
    """A name that resembles none may be of something that is not installed here."""
    if near := difflib.get_close_matches(word, choices, n=3, cutoff=likeness):
        raise UsageError(f"unknown {what} {word!r}. Did you mean {' or '.join(near)}?")


def _require_architecture(arch: str, target: Target | None) -> None:
    if len(parts := arch.replace(",", " ").split()) > 1:
        raise UsageError(
            f"write several architectures as a list: arch = [{', '.join(map(repr, parts))}]".replace("'", '"')
        )
    names = [each.name for each in architectures()] + [
        name for each in long_tail.LIBRARIES for name in long_tail.recorded(each)
    ]
    if not any(fnmatchcase(name, arch) for name in names):
        names += [name for each in long_tail.LIBRARIES for name in long_tail.installed(each, declared(target).build)]
        if not any(fnmatchcase(name, arch) or same_architecture(arch, name) for name in names):
            _require_no_slip("architecture", arch, set(names))


def _require_setting(name: str, value: Any, archs: Sequence[str]) -> None:
    """A long-tail model's settings are its config's keys, which cannot be known here."""
    exact = {each.name: each for each in architectures()}
    if name == "memory":
        if value not in get_args(MemoryKind):
            raise UsageError(unknown("kind of memory", value, get_args(MemoryKind)))
        return
    if name in OPTION_NAMES and value == "*":
        return
    if name in OPTION_NAMES:
        makers: list[Callable[[], object]] = [lambda: ContextOptions(**{name: value})]
    elif archs and all("*" in a or a in exact.keys() - PROMOTED for a in archs) and name not in ("seed", "format"):
        hparams = {each: {field.name for field in dataclasses.fields(a.hparams)} for each, a in exact.items()}
        if not any(name in names for names in hparams.values()):
            raise UsageError(unknown("option or hyperparameter", name, set(OPTION_NAMES).union(*hparams.values())))
        if not isinstance(value, str):  # a size may be valid beside others that are not the defaults
            return
        makers = [
            functools.partial(a.load_hparams, Source({name: value}))
            for each, a in exact.items()
            if name in hparams[each]
        ]
    else:
        return
    errors = []
    for make in makers:
        try:
            make()
            return
        except EngineError as error:
            errors.append(error)
    quoted = isinstance(value, str) and (value.isdigit() or value in ("true", "false"))
    raise UsageError(f'in "when": {errors[0]}' + (f". Write {name} = {value}, without quotes" if quoted else ""))
