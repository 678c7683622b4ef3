"""The requests of a serving case after each step, with what each reused."""

from collections.abc import Iterator

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Served
from kvcheck.cases.picture import Mark, Picture, Shade

_WAITING = Mark("?", Shade.FADED, "not yet answered")
_REUSED = Mark("=", Shade.HELD, "reused")
_COMPUTED = Mark("#", Shade.NEW, "computed")
_GENERATED = Mark("+", Shade.FADED, "generated")
_WRONG = Mark("!", Shade.ALERT, "wrong")


def timelines(case: Case, outcome: Outcome) -> Iterator[Picture]:
    unsent, sent = {served.id: served for served in outcome.served}, []
    for number, step in enumerate(outcome.steps):
        if served := unsent.pop(getattr(step.op, "id", ""), None):
            sent.append(served)
        picture = {each.id: _lane(each, number) for each in sent}
        failure = outcome.failure if number == len(outcome.steps) - 1 else None
        if failure and failure.request and failure.pos is not None:
            picture[failure.request][failure.pos] = _WRONG
        yield picture


def _lane(served: Served, step: int) -> dict[int, Mark]:
    if served.ended_at is None or step < served.ended_at:
        return dict.fromkeys(range(served.n_prompt), _WAITING)
    prompt = [_REUSED if pos < (served.reused or 0) else _COMPUTED for pos in range(served.n_prompt)]
    return dict(enumerate(prompt + [_GENERATED] * served.n_generated))
