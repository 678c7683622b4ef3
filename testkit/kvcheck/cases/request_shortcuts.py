"""Ways to shrink a serving case that edit several of its operations together."""

import itertools
import string
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, spliced
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Outcome
from kvcheck.cases.requests import Abort, Request, RestoreSlot, Wait, in_turn
from kvcheck.cases.thresholds import lesser


def request_ids() -> Iterator[str]:
    for n in itertools.count():
        yield from (f"{letter}{n or ''}" for letter in string.ascii_lowercase)


def cost(case: Case) -> tuple[int, ...]:
    """A case whose requests take turns does the same every time, so it is simpler than any other."""
    n_steps = sum(not isinstance(op, Wait) for op in case.ops)
    return in_turn(case.ops) != case.ops, n_steps, sum(op.after is not None for op in _requests(case))


def one_at_a_time(case: Case) -> Iterator[Case]:
    yield replace(case, ops=in_turn(case.ops))


def fewer_requests(case: Case) -> Iterator[Case]:
    """In ever smaller runs, the latest first. What is left keeps its waits, and the lengths of its prompts."""
    places = [i for i, op in enumerate(case.ops) if not isinstance(op, Wait)]
    for size in (64, 32, 16, 8, 4, 2, 1) if len(places) > 64 else (16, 8, 4, 2, 1):
        for stop in range(len(places), 0, -size):
            yield _without(case, places[max(stop - size, 0) : stop])


def without_the_failing(case: Case, outcome: Outcome) -> Case:
    """Less the request that got a wrong answer; or, if the server as a whole failed, less the last one sent."""
    sent = [step.op.id for step in outcome.sent if isinstance(step.op, Request)]
    id = (outcome.failure and outcome.failure.request) or (sent and sent[-1])
    places = [i for i, op in enumerate(case.ops) if isinstance(op, Request) and op.id == id]
    return _without(case, places) if places and len(_requests(case)) > 1 else case


def plainer_requests(case: Case) -> Iterator[Case]:
    """Some fields matter only together, as when every request names one slot."""
    plain: dict[str, Any] = {**Request.EXTRAS, "max_tokens": 1}
    for name, usual in plain.items():
        yield replace(
            case, ops=tuple(replace(op, **{name: usual}) if isinstance(op, Request) else op for op in case.ops)
        )
    yield from (_without(case, (), literal=op.id) for op in _requests(case))
    ids = dict(zip((op.id for op in _requests(case)), request_ids(), strict=False))
    yield replace(case, ops=tuple(_with_ids(op, ids) for op in case.ops))


def shorter_prompts(case: Case) -> Iterator[Case]:
    """The same places go from every prompt that starts alike, or from all, so that they part where they did."""
    prompts = [op.prompt for op in _requests(case) if op.after is None]
    for size in (64, 16, 4, 1):
        for lead in dict.fromkeys(((), *(prompt[:1] for prompt in prompts))):
            longest = max((len(prompt) for prompt in prompts if prompt[: len(lead)] == lead), default=0)
            starts = range(longest - size, -1, -size) if longest <= 16 * size else ()  # what stays long, must
            for start in starts if len(starts) <= 4 else (starts[0], starts[len(starts) // 2], starts[-1]):
                yield replace(case, ops=tuple(_shortened(op, lead, start, start + size) for op in case.ops))


def lower_lengths(case: Case) -> Iterator[Case]:
    """By bisection, for what has to stay long: the prompts lose their ends, or their starts; an answer its end."""
    longest = max((len(op.prompt) for op in _requests(case)), default=0)
    for n in lesser(longest) if longest > 64 else ():
        for start, stop in ((n, longest), (0, longest - n)):
            yield replace(case, ops=tuple(_shortened(op, (), start, stop) for op in case.ops))
    for i, op in enumerate(case.ops):
        if isinstance(op, Request) and op.max_tokens > 16:
            yield from (spliced(case, i, i + 1, replace(op, max_tokens=n)) for n in lesser(op.max_tokens))


def _requests(case: Case) -> list[Request]:
    return [op for op in case.ops if isinstance(op, Request)]


def _with_ids(op: Operation, ids: Mapping[str, str]) -> Operation:
    return replace(op, **{key: ids[id] for key, id in vars(op).items() if key in ("id", "after") and id is not None})


def _shortened(op: Operation, lead: tuple[int, ...], start: int, stop: int) -> Operation:
    if isinstance(op, Request) and op.after is None and op.prompt[: len(lead)] == lead:
        return replace(op, prompt=op.prompt[:start] + op.prompt[stop:] or op.prompt[:1])
    return op


def _without(case: Case, places: Collection[int], *, literal: str | None = None) -> Case:
    """A request that came after one of those, or is `literal`, gets its text, with zeros for the completion."""
    ops: list[Operation] = []
    texts: dict[str, tuple[int, ...]] = {}
    made: set[str | None] = set()
    for i, op in enumerate(case.ops):
        kept = op
        if isinstance(op, Request):
            earlier = texts.get(op.after or "", ())
            prompt = earlier[: max(len(earlier) - op.drop, 1)] + op.prompt
            texts[op.id] = prompt + (0,) * op.max_tokens
            if op.id == literal or f"request {op.after}" not in made:
                kept = replace(op, prompt=prompt, after=None, drop=0)
        idle = isinstance(op, Wait) and ops[-1:] in ([], [Wait()])
        if i not in places and not idle and not (isinstance(op, Abort | RestoreSlot) and op.mistake(made)):
            ops.append(kept)
            made.add(op.makes())
    return replace(case, ops=tuple(ops))
