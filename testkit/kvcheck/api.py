"""Checking a target from Python."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.files import format_case, load_case
from kvcheck.cases.outcome import Outcome, Step
from kvcheck.errors import Inconclusive, UsageError, as_usage_errors, printable
from kvcheck.findings.known import load_known
from kvcheck.generate.recipe import USUAL_LENGTH, Recipe
from kvcheck.levels import level_of
from kvcheck.protocols.declarations import AnyTarget
from kvcheck.protocols.memory import Target
from kvcheck.protocols.setup import suited
from kvcheck.registry.choice import TargetChoice, as_target, choose, joined
from kvcheck.report.contents import Report
from kvcheck.report.scope import describe_doubt, describe_scope
from kvcheck.report.text import describe_failure
from kvcheck.running.guard import unwatched
from kvcheck.search.baseline import baseline_pool
from kvcheck.search.loop import Search, in_turns
from kvcheck.search.options import SearchOptions, stages_named
from kvcheck.search.results import Result, Verdict
from kvcheck.search.timing import time_limit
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
    target: AnyTarget | str,
    arch: str,
    *,
    seed: int = 0,
    examples: int | None = None,
    time: float | None = None,
    quick: bool = False,
    stages: Iterable[str] | None = None,
    max_findings: int = 20,
    length: int = USUAL_LENGTH,
    shard: tuple[int, int] = (1, 1),
    known: PathLike | None = None,
    strict: bool = False,
    self_replay: bool = False,
    arguments: Mapping[str, Any] | None = None,
    backend: str | None = None,
    lib: PathLike | None = None,
    url: str | None = None,
    jobs: int = 1,
    timeout: float = TIMEOUT,
    baseline: AnyTarget | str | None = None,
    baseline_arguments: Mapping[str, Any] | None = None,
    baseline_lib: PathLike | None = None,
    baseline_python: PathLike | None = None,
    **fixed: Any,
) -> Result:
    """Fuzz one architecture. Further keywords fix hyperparameters and context options that would be drawn.

    `arguments` are the target's, as with `--with`. With a baseline, which is another target, or the same with other
    arguments or in another environment, only what that lacks is a finding.
    """
    recipe = Recipe(arch, fixed, length, strict=strict, self_replay=self_replay)
    options = SearchOptions(seed=seed, examples=examples, seconds=time, max_findings=max_findings, shard=shard)
    options, start = replace(options, stages=stages_named(stages, quick=quick)), monotonic()
    chosen = _chosen(target, joined(arguments, backend=backend, lib=lib, url=url))
    differences = joined(baseline_arguments, lib=baseline_lib)
    if baseline is None and isinstance(chosen, TargetChoice):
        older: AnyTarget | TargetChoice | None = chosen.baseline(differences, baseline_python)
    elif differences or baseline_python:
        raise UsageError("baseline_arguments, baseline_lib and baseline_python need a target's name, and no baseline")
    else:
        older = None if baseline is None else _chosen(baseline, joined({}, backend=backend))
    with (
        as_usage_errors(),
        Pool(chosen, jobs=jobs, timeout=timeout) as pool,
        baseline_pool(older, timeout) as other,
    ):
        entries = [] if known is None else load_known(known, pool.target)
        search = Search(pool, recipe, options, entries, baseline=other)
        with time_limit(time, start, pool, other) as deadline:
            for _ in in_turns([(search.result, search.steps())], deadline - monotonic()):
                pass
    return search.result


def check(target: AnyTarget | str, arch: str, **options: Any) -> Result:
    """Fuzz until the first finding, and raise it as an `AssertionError`. The options are those of `find_faults`.

    Raises `Inconclusive` if too little was checked to say.
    """
    __tracebackhide__ = True
    result = find_faults(target, arch, **{"max_findings": 1, **options})
    scope = "\n".join(describe_scope(Report(*result.target, options.get("seed", 0), [result])))
    if result.findings:
        raise CheckFailed(result, scope)
    if result.verdict is Verdict.SKIPPED:
        raise Inconclusive(f"nothing was checked on {result.arch}: {describe_doubt(result)}")
    if result.verdict is Verdict.INCONCLUSIVE:
        raise Inconclusive(f"too little was checked on {result.arch}: {describe_doubt(result)}\n{scope}")
    return result


def replay(
    case: Case | PathLike,
    target: AnyTarget | str = "engine",
    *,
    arguments: Mapping[str, Any] | None = None,
    backend: str | None = None,
    lib: PathLike | None = None,
    url: str | None = None,
    timeout: float = TIMEOUT,
) -> Outcome:
    """Run a case or a case file, then probe every live sequence."""
    given = joined(arguments, backend=backend, lib=lib, url=url)
    loaded = case if isinstance(case, Case) else load_case(case, lib=given.get("lib"))
    with as_usage_errors(), Pool(_chosen(target, given), timeout=timeout) as pool:
        return pool.run(loaded, explain=True)


def run_case(
    target: AnyTarget | str, case: Case, *, explain: bool = False, watch: Callable[[Step], None] = unwatched
) -> Outcome:
    """The same in this process. `watch` is told of each step before it is sent, as failed, and again once judged."""

    def watch_steps(event: object) -> None:
        if isinstance(event, Step):
            watch(event)

    made = as_target(target)
    explain = explain or watch is not unwatched  # so that each step is judged before the next is sent
    return level_of(made).run(made, suited(case, made), explain=explain, watch=watch_steps)


def load_target(name: str, /, **arguments: Any) -> Target:
    """A target by name, in this process: if it is native code and aborts, so does the caller."""
    return choose(name, **arguments).make()


def _chosen(target: AnyTarget | str, arguments: Mapping[str, Any]) -> AnyTarget | TargetChoice:
    if isinstance(target, str):
        return choose(target, arguments)
    if arguments and arguments != {"backend": "cpu"}:
        raise UsageError(f"{', '.join(arguments)} can only be given with a target's name, and not with an object")
    return target
