"""A request reuses what the server promises, computes no more than the rest, and reuses nothing from before a reset.

A baseline needs no promise: on the same requests, one at a time, a build must not reuse clearly less.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvcheck.cases.outcome import Failure, Kind, Outcome, Served, Status
from kvcheck.cases.requests import Reset
from kvcheck.checks.check import Check, Failed, Reply
from kvcheck.protocols.client import Answer
from kvcheck.protocols.promises import Event, Source, is_plain, most_left_by, sources

_FEWEST_LOST, _LEAST_SHARE = 4, 1 / 3
"""Against a baseline, a loss counts if it is so many tokens, and more than this share of what that reuses."""
_AGAINST_THE_BASELINE = "the baseline reuses them"


def _for_control(failure: Failure, outcome: Outcome) -> Failure:
    return replace(failure, allowed=min(failure.allowed, outcome.reused_by(failure.request)))


LOST_HIT = Kind(
    "lost hit",
    effect="computes again what the server had in its cache",
    expected="A request reuses what the server has computed before, and had no need to evict.",
    assertion="reused = client.answers[{failure.request!r}].reused\nassert reused >= {failure.allowed}, reused",
    gist=lambda failure: failure.message.partition(": ")[2],
    for_control=_for_control,
)
REPEATED_WORK = Kind(
    "repeated work",
    effect="computes the tokens that it is said to reuse",
    expected="A request computes only the tokens of its prompt that it does not reuse.",
    assertion="answer = client.answers[{failure.request!r}]\n"
    "assert answer.reused + answer.computed <= len(answer.query.prompt), (answer.reused, answer.computed)",
)
STALE_HIT = Kind(
    "stale hit",
    effect="leaves a later request something from before it",
    expected="After a reset, nothing that was computed before it is reused.",
    assertion="reused = client.answers[{failure.request!r}].reused\nassert reused <= {failure.allowed}, reused",
    for_control=lambda failure, outcome: replace(failure, allowed=max(each.reused or 0 for each in outcome.served)),
)


class Hits(Check):
    name = "hits"

    def on_reply(self, reply: Reply) -> None:
        answer = reply.answer
        if not reply.events:
            return
        if answer.reused is None:
            self.count(obstacle="the server did not say what it reused")
            return
        _require_nothing_from_before_a_reset(answer, reply.events)
        if not is_plain(answer):
            self.count(obstacle="the request did not run alone and to its end")
            return
        earlier = [*sources(answer.query, reply.events[: reply.events.index(answer)])]
        if any(answer.reused <= source.n_shared for source in earlier):  # a larger claim is the reuse check's business
            _require_no_more_work(answer)
        self._require_the_promised(reply, earlier)

    def _require_the_promised(self, reply: Reply, earlier: Sequence[Source]) -> None:
        query, reused = reply.answer.query, reply.answer.reused or 0
        offers = [
            (promise.n_tokens(source), promise.text, source.earlier.query.id)
            for source in earlier
            if source.n_shared
            for promise in reply.features.promises
        ]
        due, why, source = max(offers, key=lambda offer: offer[0], default=(0, "", ""))
        self.count(obstacle="" if due > 0 else "nothing was promised")
        if reused < due:
            raise _lost(query.id, reused, due, source, why)


def _lost(id: str, reused: int, due: int, source: str, why: str) -> Failed:
    message = f"request {id} reused {reused} of the {due} tokens that are due: {why}"
    tokens = "1 token" if due == 1 else f"{due} tokens"
    explanation = f"Request {id} could have reused {tokens} of request {source}, and reused {reused}."
    return Failed(LOST_HIT, message, explanation=explanation, request=id, allowed=due)


def _require_no_more_work(answer: Answer) -> None:
    id, n_prompt, reused, computed = answer.query.id, len(answer.query.prompt), answer.reused or 0, answer.computed
    if computed is not None and reused + computed > n_prompt:
        message = f"request {id} is said to reuse {reused} of its {n_prompt} tokens, but {computed} were computed"
        raise Failed(REPEATED_WORK, message, request=id)


def _require_nothing_from_before_a_reset(answer: Answer, events: Sequence[Event]) -> None:
    """A request that was open at the reset, or had been aborted, may still leave its tokens after it."""
    resets = [i for i, each in enumerate(events[: events.index(answer)]) if isinstance(each, Reset)]
    if not resets or answer.query.n > 1:
        return
    most = 0
    for i, other in enumerate(events):
        if isinstance(other, Answer) and other is not answer and (i > resets[-1] or other.outlasted or other.aborted):
            most = max(most, most_left_by(other, answer.query))
    if (answer.reused or 0) > most:
        message = f"request {answer.query.id} reused {answer.reused} tokens, and only {most} came after the reset"
        raise Failed(STALE_HIT, message, request=answer.query.id, allowed=most)


def can_lose_a_hit(outcome: Outcome) -> bool:
    return any(each.n_ideal - (each.reused or 0) >= _FEWEST_LOST for each in _comparable(outcome))


def with_lost_hits(outcome: Outcome, other: Outcome) -> Outcome:
    """As a failure, if it has reused clearly less than the other build did of the same case."""
    for ours, theirs in zip(_comparable(outcome), _comparable(other), strict=False):
        reused, due = ours.reused or 0, min(theirs.reused or 0, ours.n_ideal)
        if due - reused >= _FEWEST_LOST and due - reused > _LEAST_SHARE * due and not outcome.failure:
            *steps, last = outcome.steps[: (ours.ended_at or 0) + 1]
            failure = _lost(ours.id, reused, due, ours.source, _AGAINST_THE_BASELINE).failure
            return replace(outcome, steps=(*steps, replace(last, status=Status.FAILED)), failure=failure)
    return outcome


def _comparable(outcome: Outcome) -> Sequence[Served]:
    """The requests up to the first that may come out differently from run to run."""
    n_plain = next((i for i, each in enumerate(outcome.served) if not each.is_plain), len(outcome.served))
    return outcome.served[:n_plain]
