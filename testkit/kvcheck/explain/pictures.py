"""Which positions each sequence holds at each step of a memory case, as the oracle has it."""

from collections import Counter
from collections.abc import Iterator

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.cases.picture import Mark, Picture, Shade
from kvcheck.oracle.contract import judge
from kvcheck.oracle.history import History, sees


def pictures(case: Case, outcome: Outcome) -> Iterator[Picture]:
    """After each step. A step that failed is shown as it should have turned out."""
    after = History.empty(case.build_model(), case.memory_options)
    for step in outcome.steps:
        before = after
        if step.status in (Status.ACCEPTED, Status.FAILED):
            after = judge(before, step.op).after
        yield {f"seq {seq}": dict(_marks(before, after, seq)) for seq in after.live()}


def _marks(before: History, after: History, seq: int) -> Iterator[tuple[int, Mark]]:
    sequence, windows = after.seqs[seq], after.model.memory_spec.windows
    fresh = {entry.pos for entry in set(sequence.entries) - set(before.seqs[seq].entries)}
    for pos, count in Counter(entry.pos for entry in sequence.entries).items():
        if count > 1:
            yield pos, Mark(str(min(count, 9)), Shade.ALERT, "tokens at one position")
        elif not all(sees(window, sequence.next_pos - 1, pos) for window in windows):
            yield pos, Mark("~", Shade.FADED, "outside a window")
        else:
            yield pos, Mark("#", Shade.NEW, "new or moved") if pos in fresh else Mark("#", Shade.HELD, "held")
