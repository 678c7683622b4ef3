"""The engine under test and its baseline, as the command line names them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from kvcheck.errors import UsageError
from kvcheck.search.baseline import baseline_pool
from kvcheck.targets.choice import TargetChoice
from kvcheck.workers.pool import Pool

_MOST_AUTO_JOBS = 16


@dataclass(frozen=True)
class Engines:
    target: str | None
    backend: str
    lib: str | None
    url: str | None
    baseline_lib: str | None
    baseline_python: str | None
    timeout: float
    in_process: bool

    def choice(self, *, serving: bool = False) -> TargetChoice:
        """Without `--target`, the other options say which is meant."""
        library, own = ("llama-server", "server") if serving else ("llama.cpp", "engine")
        implied = library if self.lib or self.baseline_lib else "openai" if self.url else own
        return TargetChoice(self.target or implied, self.backend.lower(), self.lib, self.url)

    def n_jobs(self, jobs: str, *, real_model: bool) -> int:
        """`auto` is one for each core, unless they would share a GPU or a server, or each load a real model."""
        if jobs.lower() != "auto":
            if not (jobs.isdecimal() and 1 <= int(jobs) <= 256):
                raise UsageError(f"--jobs takes auto, or a number from 1 to 256, not {jobs!r}")
            return int(jobs)
        if self.in_process or self.url or self.backend.lower() == "cuda" or real_model:
            return 1
        n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(n_cores, _MOST_AUTO_JOBS)

    @contextlib.contextmanager
    def pools(self, choice: TargetChoice, jobs: int = 1) -> Iterator[tuple[Pool, Pool | None]]:
        other = choice.baseline(self.baseline_lib, self.baseline_python)
        with (
            Pool(choice, jobs=jobs, timeout=self.timeout, isolate=not self.in_process) as pool,
            baseline_pool(other, self.timeout) as baseline,
        ):
            yield pool, baseline
