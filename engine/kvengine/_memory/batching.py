"""From a batch to runs of tokens, and from runs to micro-batches."""

from collections.abc import Iterator, Sequence

from kvengine._batch import Batch
from kvengine._errors import InvalidArgument, whole_number
from kvengine._memory.part import Run
from kvengine._memory.timeline import Timeline


def read_runs(batch: Batch, tokens: Sequence[int], timelines: Sequence[Timeline], n_positions: int) -> list[Run]:
    """The batch's runs in order of their first tokens, or `InvalidArgument`."""
    if not tokens:
        raise InvalidArgument("the batch is empty")
    for name in ("seqs", "positions", "logits"):
        if (column := getattr(batch, name)) is not None and len(column) != len(tokens):
            raise InvalidArgument(f"the batch has {len(tokens)} tokens but {len(column)} entries in {name}")
    runs: list[Run] = []
    latest: dict[int, tuple[Run, list[int]]] = {}
    for row, given in enumerate(batch.seqs):
        members = given if isinstance(given, tuple | list) else (given,)
        seqs = tuple(sorted({whole_number(seq, "sequence id", len(timelines)) for seq in members}))
        if not seqs:
            raise InvalidArgument(f"token {row} of the batch has no sequence")
        run, rows = latest.get(seqs[0], (None, []))
        if run is None or run.seqs != seqs or any(latest[seq][0] is not run for seq in seqs):
            start = _next_position(seqs, runs, tokens, timelines)
            if start is None:
                start = 0 if batch.positions is None else batch.positions[row] or 0
            run = Run(seqs, whole_number(start, "position", n_positions), rows := [])
            runs.append(run)
            latest.update(dict.fromkeys(seqs, (run, rows)))
        position = whole_number(run.start + len(rows), "position", n_positions)
        if batch.positions is not None and batch.positions[row] not in (None, position):
            raise InvalidArgument(
                f"sequence {seqs[0]} continues at position {position}, not at {batch.positions[row]!r}"
            )
        rows.append(row)
    return runs


def _next_position(
    seqs: tuple[int, ...], earlier: Sequence[Run], tokens: Sequence[int], timelines: Sequence[Timeline]
) -> int | None:
    """Where the sequences continue after the batch's earlier runs. None if they are empty."""
    histories = [timelines[seq] for seq in seqs]
    for run in earlier:
        for i, seq in enumerate(seqs):
            if seq in run.seqs:
                histories[i] = histories[i].extended(run.start, [tokens[row] for row in run.rows])
    if len({history.digest for history in histories}) > 1:
        raise InvalidArgument(f"one token cannot go to sequences {list(seqs)}: their histories differ")
    return histories[0].positions[-1] + 1 if histories[0].positions else None


def micro_batches(runs: Sequence[Run], n_ubatch: int, *, equal: bool) -> Iterator[list[Run]]:
    """Each has at most `n_ubatch` tokens and names a sequence once. A sequence's tokens stay in order."""
    waiting = list(runs)
    if len(runs) == 1 and len(runs[0].rows) <= n_ubatch:  # by far the commonest batch
        yield waiting
        return
    while waiting:
        ready = _ready(waiting)[:n_ubatch]
        if equal:
            lengths = [min(n_ubatch // len(ready), *(len(waiting[i].rows) for i in ready))] * len(ready)
        else:
            lengths = []
            for i in ready:
                lengths.append(min(len(waiting[i].rows), n_ubatch - sum(lengths)))
        taken = []
        for i, n in zip(ready, lengths, strict=True):
            if n:
                run = waiting[i]
                taken.append(Run(run.seqs, run.start, run.rows[:n]))
                waiting[i] = Run(run.seqs, run.start + n, run.rows[n:])
        yield taken
        waiting = [run for run in waiting if run.rows]


def _ready(waiting: Sequence[Run]) -> list[int]:
    """The runs that no earlier run shares a sequence with."""
    busy: set[int] = set()
    ready = []
    for i, run in enumerate(waiting):
        if busy.isdisjoint(run.seqs):
            ready.append(i)
        busy.update(run.seqs)
    return ready
