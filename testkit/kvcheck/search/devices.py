"""What a device has to do with a failure, by running its case on the CPU, and with each of the backend's switches."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.decode import Decode
from kvcheck.cases.outcome import Outcome
from kvcheck.cases.requests import Request, Wait
from kvcheck.checks.returns import HANG
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding, OnDevice
from kvcheck.findings.patterns import are_silent
from kvcheck.protocols.declarations import Switching, devices_of
from kvcheck.registry.choice import choice_of
from kvcheck.workers.pool import Pool

_MOST_PASTLESS = 6
_N_IF_FLAKY = 20
"""How often a case that fails only now and then must pass, to count as cured."""
_OFTEN = 6
"""Of so many runs. One that fails less often could pass them all by chance."""


class DeviceTriage:
    """It does nothing for a run on the CPU."""

    def __init__(self, pool: Pool) -> None:
        choice = choice_of(pool.target)
        self._pool, self._choice = pool, choice if choice and choice.backend != "cpu" else None
        self._cpu_agrees: dict[tuple[str, ...], bool] = {}

    def sharpened(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
        """An engine that agrees with the oracle on the CPU has no other arithmetic to plead on a device."""
        if self._choice is None or outcome.other_arithmetic is None:
            return case, outcome
        if (key := (case.arch, *outcome.other_arithmetic)) not in self._cpu_agrees:
            with self._with(backend="cpu") as cpu:
                there = cpu.run(case)
            self._cpu_agrees[key] = there.other_arithmetic is None and there.tally.n_decodes > 0
        if not self._cpu_agrees[key]:
            return case, outcome
        return (case := replace(case, exact=True)), self._pool.run(case)

    def traced(self, finding: Finding) -> Finding:
        if self._choice is None:
            return finding
        note = OnDevice(device=self._name(finding), backend=self._choice.backend.rstrip(":0123456789"))
        if finding.flaky and sum(bool(self._pool.run(finding.case).failure) for _ in range(_N_IF_FLAKY)) < _OFTEN:
            return replace(finding, on_device=note)
        with self._with(backend="cpu") as cpu:
            there = _worst(cpu, finding)
        if there.failure:
            kinds = {there.failure.kind, finding.failure.kind}
            return replace(finding, on_device=replace(note, on_cpu_too=len(kinds) == 1 or are_silent(kinds) or None))
        if there.unsupported:
            return replace(finding, on_device=note)
        needs_past = bool(finding.outcome.sent) and not any(
            self._fails_at_once(case, _n_runs(finding)) for case in _without_a_past(finding)
        )
        note = replace(note, on_cpu_too=False, needs_past=needs_past)
        return replace(finding, on_device=self._with_switch(note, finding))

    def _fails_at_once(self, case: Case, n_runs: int) -> bool:
        outcomes = (self._pool.run(case) for _ in range(n_runs))
        return any(outcome.failure and len(outcome.steps) <= len(case.ops) for outcome in outcomes)

    def _with_switch(self, note: OnDevice, finding: Finding) -> OnDevice:
        """Each try of a hang would take a whole time-out."""
        target = self._pool.target
        for switch in target.switches() if isinstance(target, Switching) and finding.failure.kind is not HANG else ():
            note = replace(note, n_switches=note.n_switches + 1)
            with contextlib.suppress(UsageError), self._with(switch=switch) as other:  # it may turn the device off
                outcome = _worst(other, finding)
                if not outcome.failure and not outcome.unsupported and outcome.other_arithmetic is None:
                    return replace(note, switch=switch)
        return note

    def _name(self, finding: Finding) -> str:
        """A crash leaves no word of where the cache lay. It is then the backend's first device."""
        assert self._choice is not None
        backend = self._choice.backend
        own = [name for name in devices_of(self._pool.target) if name.lower().startswith(backend) and name != backend]
        return " and ".join(
            [name for name in finding.outcome.cache_on if name.lower() != "cpu"] or own[:1] or [backend]
        )

    @contextlib.contextmanager
    def _with(self, **arguments: str) -> Iterator[Pool]:
        """In a process of its own, since a backend reads its switches as it starts."""
        assert self._choice is not None
        choice = replace(self._choice, arguments={**self._choice.arguments, **arguments})
        with Pool(choice, timeout=min(self._pool.timeout, self._pool.time_left()), isolate=True) as pool:
            yield pool
        self._pool.time_left()  # a time-out that the run's end has cut short shows nothing


def _n_runs(finding: Finding) -> int:
    return _N_IF_FLAKY if finding.flaky else 1


def _worst(pool: Pool, finding: Finding) -> Outcome:
    for _ in range(_n_runs(finding)):
        if (outcome := pool.run(finding.case)).failure:
            break
    return outcome


def _without_a_past(finding: Finding) -> Iterator[Case]:
    """Each of its last batches or prompts as the first of a context, and in one micro-batch."""
    case, sent = finding.case, [step.op for step in finding.outcome.sent]
    options = {name: value for name, value in case.context.changed().items() if name not in ("n_batch", "n_ubatch")}
    for op in [op for op in sent if isinstance(op, Decode | Request)][-_MOST_PASTLESS:]:
        if isinstance(op, Decode):
            n_ubatch = max(len(op.order()), case.memory_options.n_ubatch)
            yield replace(case, ops=(op,), context=replace(case.memory_options, n_ubatch=n_ubatch))
        elif op.prompt:
            yield replace(case, ops=(Request(op.id, op.prompt), Wait()), context=type(case.context)(**options))
