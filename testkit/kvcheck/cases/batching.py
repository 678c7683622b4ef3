"""A case without one kind of batch."""

from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.operation import Batching
from kvcheck.cases.requests import in_turn


def unbatched(case: Case, batching: Batching) -> Case:
    if batching is Batching.CONCURRENT:
        return replace(case, ops=in_turn(case.ops))
    return replace(case, ops=tuple(new for op in case.ops for new in op.unbatched(batching)))
