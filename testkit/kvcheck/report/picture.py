"""Which positions each sequence holds at each step of a case, as the oracle has it."""

from collections.abc import Iterator

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.oracle.contract import judge
from kvcheck.oracle.history import History, sees

_WIDEST = 64
LEGEND = "# held   ~ outside a window   2 tokens at one position   . none"


def histories(case: Case, outcome: Outcome) -> Iterator[History]:
    """After each step. A step that failed is shown as it should have turned out."""
    history = History.empty(case.build_model(), case.context)
    for step in outcome.steps:
        if step.status in (Status.ACCEPTED, Status.FAILED):
            history = judge(history, step.op).after
        yield history


def marks(history: History, seq: int) -> dict[int, str]:
    """A character for each position that the sequence holds."""
    sequence, windows = history.seqs[seq], history.model.memory_spec.windows
    found: dict[int, str] = {}
    counts: dict[int, int] = {}
    for _, pos in sequence.entries:
        counts[pos] = counts.get(pos, 0) + 1
        in_view = all(sees(window, sequence.next_pos - 1, pos) for window in windows)
        found[pos] = str(min(counts[pos], 9)) if counts[pos] > 1 else "#" if in_view else "~"
    return found


def picture(history: History) -> list[str]:
    """A line for each live sequence, under a ruler. Of a long history, only the end."""
    rows = {seq: marks(history, seq) for seq in history.live()}
    if not rows:
        return []
    end = max(max(row) for row in rows.values()) + 1
    start = -(-max(end - _WIDEST, 0) // 5) * 5
    ruler = "".join(f"{pos:<5}" for pos in range(start, end, 5)).rstrip()
    lines = [f"seq {seq:<4} " + "".join(row.get(pos, ".") for pos in range(start, end)) for seq, row in rows.items()]
    return [f"position {ruler}", *lines]
