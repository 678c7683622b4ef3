"""The engine under test and its baseline, as the command line names them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvcheck.commands.settings import split_pairs
from kvcheck.errors import UsageError
from kvcheck.registry.choice import TargetChoice, choose, joined
from kvcheck.search.baseline import baseline_pool
from kvcheck.workers.pool import Pool

_MOST_AUTO_JOBS = 16
_ON_THE_HOST = ("cpu", "simulated")


@dataclass(frozen=True, kw_only=True)
class Engines:
    target: str | None
    arguments: list[str] | None
    backend: str | None
    lib: str | None
    url: str | None
    baseline_with: list[str] | None
    baseline_lib: str | None
    baseline_python: str | None
    timeout: float
    in_process: bool

    @property
    def given(self) -> dict[str, Any]:
        """The target's arguments."""
        backend = self.backend and self.backend.lower()
        return joined(split_pairs(self.arguments, "--with"), backend=backend, lib=self.lib, url=self.url)

    @property
    def given_to_baseline(self) -> dict[str, Any]:
        return joined(split_pairs(self.baseline_with, "--baseline-with"), lib=self.baseline_lib)

    def choice(self, *, serving: bool = False) -> TargetChoice:
        """Without `--target`, the arguments say which is meant."""
        if "lib" in self.given or "lib" in self.given_to_baseline:
            default = "llama-server" if serving else "llama.cpp"
        elif "url" in self.given:
            default = "openai"
        else:
            default = "server" if serving else "engine"
        return choose(self.target or default, self.given)

    def n_jobs(self, jobs: str, *, real_model: bool) -> int:
        """`auto` is one for each core, unless they would share a GPU or a server, or each load a real model."""
        if jobs.lower() != "auto":
            if not (jobs.isdecimal() and 1 <= int(jobs) <= 256):
                raise UsageError(f"--jobs takes auto, or a number from 1 to 256, not {jobs!r}")
            return int(jobs)
        if self.in_process or real_model or "url" in self.given or self.given.get("backend", "cpu") not in _ON_THE_HOST:
            return 1
        n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(n_cores, _MOST_AUTO_JOBS)

    @contextlib.contextmanager
    def pools(self, choice: TargetChoice, jobs: int = 1) -> Iterator[tuple[Pool, Pool | None]]:
        other = choice.baseline(self.given_to_baseline, self.baseline_python)
        with (
            Pool(choice, jobs=jobs, timeout=self.timeout, isolate=not self.in_process) as pool,
            baseline_pool(other, self.timeout) as baseline,
        ):
            yield pool, baseline
