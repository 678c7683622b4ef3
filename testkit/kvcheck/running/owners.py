"""Whose failure it is: the engine's, or kvcheck's own. Those of the set-up are raised where they are met."""

from dataclasses import replace

from kvcheck.cases.outcome import Failure
from kvcheck.errors import OwnFault
from kvcheck.protocols.declarations import declared
from kvcheck.running.remembering import once
from kvcheck.running.trial import Trial

_NOT_THE_ENGINE = "this is a fault of kvcheck or of the adapter, and no finding"


def require_the_engines(trial: Trial, failure: Failure) -> None:
    """Raises `OwnFault` unless the engine can be blamed."""
    if failure.is_slip and not trial.shares_arithmetic:  # our own engine's code is kvcheck's too
        raise OwnFault(f"{_NOT_THE_ENGINE}: {failure.message}\n{failure.details}".rstrip())
    replaced = declared(trial.target).replaces
    if not replaced or failure.kind.is_silent:
        return
    plain = replace(trial.plain_case(), arch="llama", model={}, self_replay=False)
    simplest = replace(plain, ops=(trial.reading((1, 2)),))
    first = once(trial.target, simplest.build_model(), "simplest", lambda: trial.another(simplest).failure)
    if first and not first.kind.is_silent:
        raise OwnFault(
            f"{_NOT_THE_ENGINE}: even the simplest case fails on {trial.target.name}, where the adapter stands in for "
            f"{', '.join(replaced)}. It may not fit this release. {first.message}\n{first.details}".rstrip()
        )
