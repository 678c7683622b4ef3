"""Who is to blame for a worker's death, by its journal."""

import signal
from collections.abc import Iterable

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Failure, Outcome, Status, Step, Tally
from kvcheck.checks.returns import CRASH, HANG
from kvcheck.errors import UsageError
from kvcheck.running.guard import Aside
from kvcheck.workers.messages import Event, track

_SIGNALS = {each.value: each.name for each in signal.Signals}


def post_mortem(journal: Iterable[Event], status: int, stderr: str, timeout: float) -> tuple[Case, Outcome]:
    case, steps = None, list[Step]()
    asides: list[Aside] = []
    for event in journal:
        track(asides, event)
        if isinstance(event, Case):
            case = event
        elif isinstance(event, Step):
            if steps and steps[-1].status is Status.FAILED:
                steps.pop()  # this is the same step, now judged
            steps.append(event)
    how = (
        f"was killed by {_SIGNALS.get(-status, f'signal {-status}')}" if status < 0 else f"exited with status {status}"
    )
    if _SIGNALS.get(-status) == "SIGKILL":
        raise UsageError(f"a worker process {how}, as happens when the machine runs out of memory; try fewer --jobs")
    if case is None:
        raise UsageError(f"a worker process {how} before it ran anything:\n{stderr}")
    if status == 1 and "Timeout (" in stderr:  # the watchdog's words
        failure = Failure(HANG, f"no answer within {timeout:g} s", stderr)
    else:
        failure = Failure(CRASH, ": ".join((f"the process {how}", *stderr.splitlines()[-1:])), stderr)
    tally = Tally(n_ops=sum(step.status is not Status.NOT_SENT for step in steps))
    return case, Outcome(tuple(steps), failure, tally, instead=asides[-1].case if asides else None)


def blamed(outcome: Outcome) -> Outcome:
    """A death in a run that the oracle needs is no failure of the case. That run is tried by itself."""
    if outcome.failure is None or outcome.instead is None:
        return outcome
    why = f"in a run that the oracle needs, {outcome.failure.message}"
    return Outcome(outcome.steps, unsupported=why, instead=outcome.instead)
