"""`kvcheck replay` on several builds or interpreters: since when has the fault been there?"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kvcheck.cases.case import Case
from kvcheck.commands import BAD_USE, FINDINGS, PASSED, complain
from kvcheck.commands.engines import Engines
from kvcheck.errors import UsageError, as_usage_errors, printable
from kvcheck.registry.choice import TargetChoice
from kvcheck.report.columns import aligned
from kvcheck.report.scope import describe_doubt
from kvcheck.report.wording import in_words
from kvcheck.search.loop import replay_into
from kvcheck.search.results import Result, Verdict
from kvcheck.search.sweep import TROUBLES
from kvcheck.workers.pool import Pool

Loader = Callable[[Pool, str | None], Case]
"""Reads a case for the target of a pool, and for a llama.cpp build if one is named."""


@dataclass(frozen=True)
class _Sighting:
    release: str
    fails: bool | None
    """None if the case could not be judged there."""
    words: str


def replay_on_each(
    engines: Engines, libs: Sequence[str], pythons: Sequence[str], cases: Mapping[str, Loader], *, serving: bool
) -> int:
    """The status says that some release fails; or else whether all have passed."""
    sightings: dict[str, list[_Sighting]] = {name: [] for name in cases}
    for label, choice in [*_choices(engines, libs, pythons, serving=serving)]:
        with Pool(choice, timeout=engines.timeout, isolate=True) as pool:
            for name, load in cases.items():
                sightings[name].append(_replayed(pool, label, load, choice.arguments.get("lib")))
    for name, row in sightings.items():
        table = aligned([(f"  {each.release}", each.words) for each in row])
        print(printable(f"{name}\n{table}\n{_since_when(row)}\n"))
    verdicts = {each.fails for row in sightings.values() for each in row}
    if True in verdicts:
        return FINDINGS
    if None in verdicts:
        complain("no release fails, but not every one could be checked")
        return BAD_USE
    return PASSED


def _choices(
    engines: Engines, libs: Sequence[str], pythons: Sequence[str], *, serving: bool
) -> Iterator[tuple[str, TargetChoice]]:
    if pythons and len(libs) > 1:
        raise UsageError("repeat either --lib or --python, but not both")
    for lib in () if pythons else libs:
        yield lib, replace(engines, lib=lib).choice(serving=serving)
    for python in pythons:
        yield python, _elsewhere(engines.choice(serving=serving), python)


def _elsewhere(choice: TargetChoice, python: str) -> TargetChoice:
    try:
        return choice.baseline({}, python) or choice
    except UsageError as error:
        raise UsageError(str(error).replace("--baseline-python", "--python").partition(". Name the")[0]) from None


def _replayed(pool: Pool, label: str, load: Loader, lib: str | None) -> _Sighting:
    result = Result("", name=label)
    try:
        with as_usage_errors():
            label = pool.version
            failure = replay_into(result, pool, load(pool, lib), []).failure
    except TROUBLES as error:
        return _Sighting(label, None, f"not checked: {str(error).splitlines()[0]}")
    if failure and result.verdict is Verdict.FAILED:
        return _Sighting(label, True, f"{failure.kind}: {failure.message.splitlines()[0]}")
    if result.verdict is Verdict.PASSED:
        return _Sighting(label, False, "passes")
    return _Sighting(label, None, f"not checked: {describe_doubt(result)}")


def _since_when(row: Sequence[_Sighting]) -> str:
    """In the order in which they were given."""
    judged = [each for each in row if each.fails is not None]
    changes = [
        f"{'starts' if later.fails else 'ceases'} to fail between {earlier.release} and {later.release}"
        for earlier, later in itertools.pairwise(judged)
        if earlier.fails != later.fails
    ]
    if changes:
        return f"It {in_words(changes)}."
    if not judged:
        return "It could be checked on none."
    return f"It {'fails' if judged[0].fails else 'passes'} on all{' that could be checked' if judged != row else ''}."
