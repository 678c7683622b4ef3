"""Checking a target from Python."""

import os
from collections.abc import Callable
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.files import format_case, load_case
from kvcheck.cases.outcome import Outcome, Step
from kvcheck.errors import Inconclusive, UsageError, as_usage_errors, printable
from kvcheck.findings.known import load_known
from kvcheck.generate.recipe import USUAL_LENGTH, Recipe
from kvcheck.levels import level_of
from kvcheck.report.contents import Report
from kvcheck.report.text import describe_doubt, describe_failure, describe_scope
from kvcheck.search.baseline import baseline_pool
from kvcheck.search.loop import Search, take_turns
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Conclusion, Result
from kvcheck.targets.choice import TargetChoice, as_target
from kvcheck.targets.protocol import Target
from kvcheck.targets.serving.protocol import ServingTarget
from kvcheck.targets.setup import suited
from kvcheck.workers.pool import TIMEOUT, Pool

PathLike = str | os.PathLike[str]


class CheckFailed(AssertionError):
    """Holds the shrunk `case`, and the whole `result`."""

    def __init__(self, result: Result, scope: str = "") -> None:
        self.result = result
        self.case = result.findings[0].case
        reports = [
            f"{describe_failure(f)}\n\nSave this for `kvcheck replay`:\n{format_case(f.case)}" for f in result.findings
        ]
        super().__init__(printable("\n".join((*reports, scope))))


def find_faults(
    target: Target | ServingTarget | str,
    arch: str,
    *,
    seed: int = 0,
    examples: int | None = None,
    time: float | None = None,
    max_findings: int = 20,
    length: int = USUAL_LENGTH,
    shard: tuple[int, int] = (1, 1),
    known: PathLike | None = None,
    strict: bool = False,
    self_replay: bool = False,
    backend: str = "cpu",
    lib: PathLike | None = None,
    url: str | None = None,
    jobs: int = 1,
    timeout: float = TIMEOUT,
    baseline: Target | ServingTarget | str | None = None,
    baseline_lib: PathLike | None = None,
    baseline_python: PathLike | None = None,
    **fixed: Any,
) -> Result:
    """Fuzz one architecture. Further keywords fix hyperparameters and context options that would be drawn.

    With a baseline, which is another target, build or environment, only what that lacks is a finding.
    """
    recipe = Recipe(arch, fixed, length, strict, self_replay)
    options = SearchOptions(seed=seed, examples=examples, seconds=time, max_findings=max_findings, shard=shard)
    older = None if baseline is None else _chosen(baseline, backend, None, None)
    if baseline_lib or baseline_python:
        if baseline is not None or not isinstance(target, str):
            raise UsageError(
                "baseline_lib and baseline_python apply to a target that is given by name, with no baseline"
            )
        older = TargetChoice(target, backend).baseline(_text(baseline_lib), _text(baseline_python))
    with (
        as_usage_errors(),
        Pool(_chosen(target, backend, lib, url), jobs=jobs, timeout=timeout) as pool,
        baseline_pool(older, timeout) as other,
    ):
        entries = [] if known is None else load_known(known, pool.target)
        *_, result = take_turns([Search(pool, recipe, options, entries, baseline=other)], time)
    return result


def check(target: Target | ServingTarget | str, arch: str, **options: Any) -> Result:
    """Fuzz until the first finding, and raise it as an `AssertionError`. The options are those of `find_faults`.

    Raises `Inconclusive` if too little was checked to say.
    """
    __tracebackhide__ = True
    result = find_faults(target, arch, **{"max_findings": 1, **options})
    scope = "\n".join(describe_scope(Report(*result.target, options.get("seed", 0), [result])))
    if result.findings:
        raise CheckFailed(result, scope)
    if result.verdict is Conclusion.SKIPPED:
        raise Inconclusive(f"nothing was checked on {result.arch}: {describe_doubt(result)}")
    if result.verdict is Conclusion.INCONCLUSIVE:
        raise Inconclusive(f"too little was checked on {result.arch}: {describe_doubt(result)}\n{scope}")
    return result


def replay(
    case: Case | PathLike,
    target: Target | ServingTarget | str = "engine",
    *,
    backend: str = "cpu",
    lib: PathLike | None = None,
    url: str | None = None,
    timeout: float = TIMEOUT,
) -> Outcome:
    """Run a case or a case file, then probe every live sequence."""
    loaded = case if isinstance(case, Case) else load_case(case, lib=lib)
    with as_usage_errors(), Pool(_chosen(target, backend, lib, url), timeout=timeout) as pool:
        return pool.run(loaded, explain=True)


def _unwatched(step: Step) -> None:
    pass


def run_case(
    target: Target | ServingTarget | str,
    case: Case,
    *,
    explain: bool = False,
    watch: Callable[[Step], None] = _unwatched,
) -> Outcome:
    """The same in this process. `watch` is told of each step before it is sent, as failed, and again once judged."""
    made = as_target(target)
    explain = explain or watch is not _unwatched  # so that each step is judged before the next is sent
    return level_of(made).run(
        made, suited(case, made), explain, lambda event: watch(event) if isinstance(event, Step) else None
    )


def load_target(name: str, *, backend: str = "cpu", lib: PathLike | None = None, url: str | None = None) -> Target:
    """A target by name, in this process: if it is native code and aborts, so does the caller."""
    return TargetChoice(name, backend, _text(lib), url).make()


def _chosen(
    target: Target | ServingTarget | str, backend: str, lib: PathLike | None, url: str | None
) -> Target | ServingTarget | TargetChoice:
    if isinstance(target, str):
        return TargetChoice(target, backend, _text(lib), url)
    if backend != "cpu" or lib is not None or url is not None:
        raise UsageError("backend, url and lib apply to a target that is given by name")
    return target


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)
