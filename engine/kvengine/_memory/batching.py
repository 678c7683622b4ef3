"""From a batch to runs of tokens, and from runs to micro-batches."""

from collections.abc import Iterator, Mapping, Sequence

from kvengine._batch import Batch, Patch
from kvengine._errors import InvalidArgument, whole_number
from kvengine._memory.part import Run
from kvengine._memory.timeline import Timeline
from kvengine._spec.memory import MemorySpec


def read_runs(
    batch: Batch, tokens: Sequence[int], patches: Mapping[int, Patch], timelines: Sequence[Timeline], spec: MemorySpec
) -> list[Run]:
    """The batch's runs in order of their first tokens, or `InvalidArgument`."""
    if not tokens:
        raise InvalidArgument("the batch is empty")
    for name in ("seqs", "positions", "logits", "patches"):
        if (column := getattr(batch, name)) is not None and len(column) != len(tokens):
            raise InvalidArgument(f"the batch has {len(tokens)} tokens but {len(column)} entries in {name}")
    runs: list[Run] = []
    latest: dict[int, tuple[Run, list[int], list[tuple[int, int]]]] = {}
    for row, given in enumerate(batch.seqs):
        members = given if isinstance(given, tuple | list) else (given,)
        seqs = tuple(sorted({whole_number(seq, "sequence id", len(timelines)) for seq in members}))
        if not seqs:
            raise InvalidArgument(f"token {row} of the batch has no sequence")
        patch, wanted = patches.get(row), None if batch.positions is None else batch.positions[row]
        run, rows, places = latest.get(seqs[0], (None, [], []))
        if (
            run is None
            or run.seqs != seqs
            or any(latest[seq][0] is not run for seq in seqs)
            or (spec.patch_width and not _continues(run, patch, wanted))
        ):
            start = _next_position(seqs, runs, tokens, timelines)
            if start is None:
                start = wanted or 0
            elif spec.patch_width and wanted is not None:
                start = max(whole_number(wanted, "position"), start - 1 if patch else start)
            run = Run(seqs, whole_number(start, "position", spec.n_positions), rows := [], places := [])
            runs.append(run)
            latest.update(dict.fromkeys(seqs, (run, rows, places)))
        position = whole_number(run.start if patch else run.start + len(rows), "position", spec.n_positions)
        if wanted not in (None, position):
            raise InvalidArgument(f"sequence {seqs[0]} continues at position {position}, not at {wanted!r}")
        rows.append(row)
        if patch:
            places.append((patch.row, patch.column))
    return runs


def _continues(run: Run, patch: Patch | None, position: int | None) -> bool:
    """A run is all text or all patches, and skips no position."""
    following = run.start if patch else run.start + len(run.rows)
    return bool(run.places) == bool(patch) and position in (None, following)


def _next_position(
    seqs: tuple[int, ...], earlier: Sequence[Run], tokens: Sequence[int], timelines: Sequence[Timeline]
) -> int | None:
    """Where the sequences continue after the batch's earlier runs. None if they are empty."""
    histories = [timelines[seq] for seq in seqs]
    for run in earlier:
        for i, seq in enumerate(seqs):
            if seq in run.seqs:
                histories[i] = histories[i].extended(run.positions, [tokens[row] for row in run.rows])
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
                taken.append(Run(run.seqs, run.start, run.rows[:n], run.places[:n]))
                waiting[i] = Run(run.seqs, run.start if run.places else run.start + n, run.rows[n:], run.places[n:])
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
