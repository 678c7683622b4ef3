"""Judging again the hits that a coarse cache hides from the oracle: against a fresh server that reuses nothing.

As in `second_look`, a batch of another size may tip a key into the next step of its type. So a hit that differs is
wrong only if it does so with other tokens too, every time, and by far more than batches of other sizes make a text
differ that is never reused.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from kvcheck.cases.cache_types import FINE
from kvcheck.cases.case import Case
from kvcheck.cases.control import MARKED
from kvcheck.cases.requests import Request, Wait
from kvcheck.checks.check import Distance
from kvcheck.oracle.tolerance import ROUNDING
from kvcheck.protocols.client import Answer
from kvcheck.protocols.serving import Features
from kvcheck.running.judges import apart
from kvcheck.running.second_look import N_RETELLINGS, OVER_SPREAD

Ask = Callable[[Case], Mapping[str, Answer]]
"""Runs a case on a fresh server, and judges nothing."""

_ALLOWED = ROUNDING["f16"]
_LETTERS = [token for token in range(1, 127) if token != MARKED]
_SINGLY, _AT_ONCE = "a token at a time", "in one batch"
_MOST_SINGLY = 48
_NO_ROUTE = Distance(obstacle="the hit did not come again, or had no logprobs")
_NOISY = Distance(obstacle="a text that is not reused rounds differently from one batch to another")


def is_due(case: Case, features: Features) -> bool:
    is_coarse = features.cache_type not in FINE and bool(case.build_model().memory_spec.attention)
    return is_coarse and features.arithmetic.rounds_alone and "cache" in features.fields and not features.approximate


def second_answers(case: Case, hits: Mapping[str, Answer], ask: Ask) -> Iterator[tuple[Answer, Distance]]:
    """For the first token of each. The first telling has the case's own tokens."""
    errors: dict[str, list[float]] = {id: [] for id in hits}
    spread = 0.0
    for telling in range(N_RETELLINGS + 1):
        if not errors:
            return
        told = ask(_retold(case, telling)) if telling else hits
        again = {id: told[id] for id in errors if id in told and told[id].reused}
        fresh = ask(_uncached(case, again, with_spread=telling > 0)) if again else {}
        spread = max(spread, _spread(fresh))
        for id in [*errors]:
            error = apart(again[id].completions[0], fresh[id].completions[0]) if id in fresh else None
            if error is None or error <= _ALLOWED:
                del errors[id]
                yield hits[id], _NO_ROUTE if error is None else Distance(error, _ALLOWED)
            else:
                errors[id].append(error)
    for id, each in errors.items():
        is_noise = min(each[0], statistics.median(each)) <= OVER_SPREAD * spread
        yield hits[id], _NOISY if is_noise else Distance(each[0], max(_ALLOWED, OVER_SPREAD * spread))


def _retold(case: Case, telling: int) -> Case:
    """A control's token stays, so that its fault does."""
    others = dict(zip(_LETTERS, _LETTERS[23 * telling :] + _LETTERS[: 23 * telling], strict=True))
    ops = [
        replace(op, prompt=tuple(others.get(token, token) for token in op.prompt)) if isinstance(op, Request) else op
        for op in case.ops
    ]
    return replace(case, ops=tuple(ops))


def _uncached(case: Case, hits: Mapping[str, Answer], *, with_spread: bool) -> Case:
    queries = [answer.query for answer in hits.values()]
    requests = [
        Request(each.id, each.prompt, cache=False, adapter=each.adapter, images=each.images) for each in queries
    ]
    if with_spread:
        longest = max((each.prompt for each in queries), key=len)
        requests.append(Request(_SINGLY, longest[-1:], min(len(longest), _MOST_SINGLY), cache=False))
        requests.append(Request(_AT_ONCE, (), after=_SINGLY, drop=1, cache=False))
    return case.aside([op for request in requests for op in (request, Wait())], case.context)


def _spread(fresh: Mapping[str, Answer]) -> float:
    if _AT_ONCE not in fresh:
        return 0
    return apart(fresh[_SINGLY].completions[0][-1:], fresh[_AT_ONCE].completions[0]) or 0
