"""The sequences of a context. Every change is validated here, drafted by each part, and then applied by each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvengine._backends.base import HostArray
from kvengine._batch import Batch
from kvengine._errors import BadState, InvalidArgument, whole_number
from kvengine._memory.batching import micro_batches, read_runs
from kvengine._memory.part import MemoryPart, MemorySetup, Run
from kvengine._memory.patches import mark_of, patch_inputs, read_patches
from kvengine._memory.timeline import Timeline


class MicroBatch(NamedTuple):
    inputs: Mapping[str, HostArray]
    rows: list[int]
    """Each token's index in the batch."""
    output_rows: list[int]
    """The same for each row of logits."""


class Change:
    """One all-or-nothing change. Dropping it without `apply` leaves the memory as it was."""

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self.timelines = ledger.timelines.copy()
        self._positions = [timeline.positions for timeline in self.timelines]
        self.drafts = [part.draft(self._positions) for part in ledger.parts]

    def set(self, seq: int, timeline: Timeline) -> None:
        self.timelines[seq] = timeline
        self._positions[seq] = timeline.positions

    def apply(self) -> None:
        self._ledger.timelines = self.timelines
        for draft in self.drafts:
            draft.apply()


class Ledger:
    def __init__(self, parts: Sequence[MemoryPart], setup: MemorySetup, *, poison: bool) -> None:
        self.parts = parts
        self.timelines = [Timeline()] * setup.options.n_seq_max
        self._spec = setup.spec
        self._options = setup.options
        self._poison = poison

    def seq(self, value: Any) -> int:
        return whole_number(value, "sequence id", self._options.n_seq_max)

    def poison(self, *, always: bool = False) -> None:
        if self._poison or always:
            for part in self.parts:
                part.poison()

    def remove(self, seqs: Sequence[int], p0: int | None = None, p1: int | None = None) -> None:
        change = Change(self)
        for seq in seqs:
            span = self.timelines[seq].span(p0, p1)
            change.set(seq, self.timelines[seq].without(span))
            for draft in change.drafts:
                draft.remove(seq, span)
        self._commit(change)

    def copy(self, src: int, dst: int, p0: int | None, p1: int | None) -> None:
        change = Change(self)
        span = self.timelines[src].span(p0, p1)
        change.set(dst, self.timelines[src].only(span))
        for draft in change.drafts:
            draft.copy(src, dst, span)
        self._commit(change)

    def move(self, seq: int, p0: int | None, p1: int | None, relabel: Callable[[int], int]) -> None:
        old = self.timelines[seq]
        span = old.span(p0, p1)
        new = list(old.positions)
        new[span] = [whole_number(relabel(p), "position", self._spec.n_positions) for p in old.positions[span]]
        if new != sorted(new):
            raise InvalidArgument(f"the move would change the order of the tokens of sequence {seq}")
        change = Change(self)
        change.set(seq, Timeline.of(new, old.marks))
        deltas = np.array(new, np.int64) - np.array(old.positions, np.int64)
        for draft in change.drafts:
            draft.move(seq, deltas)
        self._commit(change)

    def save(self, seq: int | None, *, partial: bool, on_device: bool) -> dict[str, HostArray]:
        seqs = range(len(self.timelines)) if seq is None else [seq]
        arrays: dict[str, HostArray] = {"n_seq": np.array([0 if seq is not None else len(seqs)])}
        for i, saved in enumerate(seqs):
            arrays[f"timeline.{i}"] = np.array(self.timelines[saved][:2], np.int64)
        for part in self.parts:
            if not (partial and _keeps_all(part)):
                save = getattr(part, "save_on_device", part.save) if on_device else part.save
                arrays |= {f"{part.name}/{name}": array for name, array in save(seqs).items()}
        return arrays | ({"partial": np.array([True])} if partial else {})

    def load(self, arrays: Mapping[str, HostArray], seq: int | None) -> None:
        seqs = self._destinations(arrays, seq)
        change = Change(self)
        for stale in range(len(seqs), len(self.timelines)) if seq is None else ():
            change.set(stale, Timeline())
            for draft in change.drafts:
                draft.remove(stale, self.timelines[stale].span(None, None))
        for i, loaded in enumerate(seqs):
            change.set(loaded, self._saved_timeline(arrays.get(f"timeline.{i}")))
        later = self._since(change.timelines[seqs[0]], seqs[0]) if "partial" in arrays else slice(0)
        for part, draft in zip(self.parts, change.drafts, strict=True):
            if "partial" in arrays and _keeps_all(part):
                draft.remove(seqs[0], later)
                continue
            prefix = f"{part.name}/"
            draft.load(seqs, {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)})
        self._commit(change)

    def prepare(self, batch: Batch, n_vocab: int) -> tuple[Change, list[MicroBatch]]:
        """Find room for the whole batch, or refuse it."""
        tokens = [whole_number(token, "token", n_vocab) for token in batch.tokens]
        patches = read_patches(batch, self._spec.patch_width)
        marks = [mark_of(patches[row]) if row in patches else token for row, token in enumerate(tokens)]
        runs = read_runs(batch, marks, patches, self.timelines, self._spec)
        if not self._options.kv_unified:  # separate caches cannot share a cell: each computes the token
            runs = [Run((seq,), run.start, run.rows, run.places) for run in runs for seq in run.seqs]
        wanted = [True] * len(tokens) if batch.logits is None else list(batch.logits)
        change, prepared = Change(self), []
        for micro in micro_batches(runs, self._options.n_ubatch, equal=bool(self._spec.states)):
            rows = [row for run in micro for row in run.rows]
            outputs = [i for i, row in enumerate(rows) if wanted[row]]
            inputs = {
                "tokens": np.array([tokens[row] for row in rows], np.int64),
                "positions": np.array([position for run in micro for position in run.positions], np.int64),
                "outputs": np.array(outputs, np.int64),
            }
            if self._spec.patch_width:
                inputs |= patch_inputs(patches, rows, self._spec.patch_width)
            for draft in change.drafts:
                inputs.update(draft.append(micro))
            for run in micro:
                for seq in run.seqs:
                    change.set(seq, change.timelines[seq].extended(run.positions, [marks[row] for row in run.rows]))
            prepared.append(MicroBatch(inputs, rows, [rows[i] for i in outputs]))
        return change, prepared

    def _commit(self, change: Change) -> None:
        change.apply()
        self.poison()

    def _destinations(self, arrays: Mapping[str, HostArray], seq: int | None) -> Sequence[int]:
        count = arrays.get("n_seq")
        if count is None or count.shape != (1,) or count.dtype != np.int64 or count[0] < 0:
            raise BadState("the saved state does not say how many sequences it has")
        n_seq = int(count[0])
        if n_seq == 0 and seq is None:
            raise BadState("this state is one sequence's: say where it goes, with seq=")
        if n_seq > 0 and seq is not None:
            raise BadState("this state is a whole context's: load it without seq=")
        if n_seq > len(self.timelines):
            raise BadState(f"the state has {n_seq} sequences, and this context's n_seq_max is {len(self.timelines)}")
        return range(n_seq) if seq is None else [seq]

    def _since(self, saved: Timeline, seq: int) -> slice:
        """The tokens that the sequence has gained since a partial snapshot."""
        now, end = self.timelines[seq], saved.positions[-1] + 1 if saved.positions else 0
        if now.only(now.span(None, end)) != saved:
            raise BadState(f"the state is a partial one, and sequence {seq} does not begin with its tokens")
        return now.span(end, None)

    def _saved_timeline(self, saved: HostArray | None) -> Timeline:
        if saved is not None and saved.dtype == np.int64 and saved.ndim == 2 and len(saved) == 2:
            positions, marks = saved.tolist()
            if positions == sorted(positions) and all(0 <= p < self._spec.n_positions for p in positions):
                return Timeline.of(positions, marks)
        raise BadState("the saved state's positions are not valid")


def _keeps_all(part: MemoryPart) -> bool:
    return getattr(part, "keeps_all", False)
