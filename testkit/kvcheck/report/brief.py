"""What ends a run on the terminal, but for its findings and its verdict. A pass fits on one screen."""

import textwrap
from collections.abc import Iterable, Iterator

from kvcheck.cases.outcome import Occasion
from kvcheck.checks import CHECKS
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Report
from kvcheck.report.devices import describe_places
from kvcheck.report.scope import describe_limits, describe_stages, describe_stale_entries, describe_subject
from kvcheck.report.text import describe_in_a_line, heading_of
from kvcheck.report.wording import counted, in_words
from kvcheck.search.results import Fate, Result

WIDTH = 120
_MOST_LINES = 19
_ORACLES = {
    OracleKind.EXACT: "an exact oracle",
    OracleKind.SELF_REPLAY: "a fresh session of the same engine, which is weaker",
    OracleKind.WORKER: "a stand-in for the worker, so kernels and the model runner were not tested",
}


def describe_briefly(report: Report) -> list[str]:
    lines = [textwrap.shorten(describe_subject(report), WIDTH)]
    lines += ["The run was interrupted. These are the results so far."] if report.interrupted else []
    if checked := [result for result in report.searched if result.n_unopened < result.n_cases]:
        lines += _wrapped([f"Checked {in_words([result.name for result in checked])}:"], indent="")
    lines += _wrapped(
        [*describe_stages(report), *describe_places(report), *_evidence(report, checked), *_excuses(report)]
    )
    notes = [*describe_stale_entries(report)]
    fixed = [fault.finding for fault in report.comparison["fixed"]]
    notes += [f"{heading_of('fixed', finding)}: {describe_in_a_line(finding)}" for finding in fixed]
    limits = _wrapped(describe_limits(report))
    rest = [*(["Not checked:", *limits] if limits else []), *_wrapped(notes, indent="")]
    if len(lines) + len(rest) <= _MOST_LINES:
        return [*lines, *rest]
    return [*[*lines, *rest][: _MOST_LINES - 1], "  ... and more, which --verbose prints."]


def _wrapped(texts: Iterable[str], indent: str = "  ") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ", max_lines=2)
    return [line for text in texts for line in wrapper.wrap(text)]


def _evidence(report: Report, checked: list[Result]) -> Iterator[str]:
    oracles: dict[OracleKind, list[str]] = {}
    for result in checked:
        oracles.setdefault(result.oracle, []).append(result.name)
        if result.other_arithmetic:
            oracles.setdefault(OracleKind.SELF_REPLAY, []).append(f"some cases of {result.name}")
    judges = [
        _ORACLES[kind] + (f" ({in_words(names, 4)})" if len(oracles) > 1 else "") for kind, names in oracles.items()
    ]
    n_ops = sum(result.tally.n_ops for result in checked)
    if n_ops and any(report.checks[Occasion(check.name)] for check in CHECKS if check.sees_contents):
        yield f"{counted(n_ops, 'operation')}, judged by {', or by '.join(judges)}."
    caught = [fate for each in checked for fates in (each.controls or {}).values() for fate in fates.values()]
    if n_caught := caught.count(Fate.CAUGHT):
        yield f"To test its own sight, the run planted faults, and caught {n_caught}."


def _excuses(report: Report) -> Iterator[str]:
    if n_known := sum(n > 0 for n in report.known.values()):
        yield f"The cases met {counted(n_known, 'known finding')}, and went on without what each needs."
    if n_old := len(report.comparison["old"]):
        yield f"The baseline has {counted(n_old, 'fault')} too, and the cases went on without what each needs."
