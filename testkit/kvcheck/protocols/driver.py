"""Turning a case's operations into calls of a session."""

import contextlib
import inspect
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvcheck.cases.case import ContextOptions
from kvcheck.cases.decode import Decode
from kvcheck.cases.decode_variants import AbortedDecode, UnplacedDecode
from kvcheck.cases.image import embedding
from kvcheck.cases.operation import Extra, Operation
from kvcheck.cases.ops import FURTHER_OPS, Clear, Load, Relay, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.errors import UsageError
from kvcheck.oracle.history import History, Sequence
from kvcheck.protocols.memory import Capabilities, Session
from kvengine import Aborted, Batch, Patch

_BYTES = (bytes, bytearray, memoryview, np.ndarray)
_SIGNATURES: dict[Extra, dict[str, tuple[str, ...]]] = {
    Extra.PARTIAL: {"save": ("partial",), "load": ("partial",), "seq_rm": ()},
    Extra.ON_DEVICE: {"save": ("on_device",), "load": ("on_device",)},
    Extra.FILE: {"save_file": (), "load_file": ()},
    Extra.CORRUPTION: {"seq_rm": (), "clear": ()},
    Extra.WIPE: {"clear": ("data",)},
    Extra.ABORT: {"decode": ("abort",), "bounds": ()},
    Extra.UNPLACED: {"decode": ("placed",)},
}
"""The methods and keywords that each needs. An adapter that wraps another has its extras, but maybe not these."""


def batch_of(history: History, op: Decode) -> Batch:
    """With every column filled in."""
    following = {seq: sequence.next_pos for seq, sequence in enumerate(history.seqs)}
    positions = []
    for feed in op.feeds:
        positions.append(feed.positions(following.get(feed.seqs[0], 0), op.image))
        following.update(dict.fromkeys(feed.seqs, positions[-1][-1] + 1))
    order, image, width = op.order(), op.image, history.model.memory_spec.patch_width
    return Batch(
        tokens=[op.feeds[i].tokens[j] for i, j in order],
        seqs=[op.feeds[i].seqs for i, _ in order],
        positions=[positions[i][j] for i, j in order],
        logits=[op.wants_logits(i, j) for i, j in order],
        patches=[Patch(embedding(op.feeds[i].tokens[j], width), *image.place(j)) for i, j in order] if image else None,
    )


def follow_up(history: History, op: Load) -> SeqRm | Clear | None:
    """What a caller does once this load has been accepted."""
    snapshot = history.slots[op.slot]
    if op.flip is not None:
        return Clear() if op.seq is None else SeqRm(op.seq)
    if isinstance(snapshot, Sequence) and history.origins[op.slot].save.partial:
        return SeqRm(op.seq, snapshot.next_pos or None)
    return None


class Driver:
    def __init__(
        self,
        session: Session,
        capabilities: Capabilities,
        open_other: Callable[[ContextOptions], Session] | None = None,
    ) -> None:
        """`open_other` is needed for a relay."""
        methods = [name for name in capabilities.ops if name not in FURTHER_OPS]
        if missing := [name for name in methods if not callable(getattr(session, name, None))]:
            raise UsageError(
                f"the adapter's {type(session).__name__} has no method {', '.join(missing)}: "
                "add it, or leave the operation out of Capabilities(ops=...)"
            )
        self._session: Any = session
        self._capabilities, self._open_other = capabilities, open_other
        self._snapshots: dict[int, Any] = {}

    def send(self, history: History, op: Operation) -> Any:
        """A decode returns its logits."""
        session = self._session
        match op:
            case AbortedDecode():
                self._abort_and_resume(batch_of(history, op), op.after)
            case UnplacedDecode():
                return session.decode(batch_of(history, op), placed=False)
            case Decode():
                return session.decode(batch_of(history, op))
            case SeqRm(seq, p0, p1):
                session.seq_rm(seq, p0, p1)
            case SeqCp(src, dst, p0, p1):
                session.seq_cp(src, dst, p0, p1)
            case SeqKeep(seq):
                session.seq_keep(seq)
            case SeqAdd(seq, delta, p0, p1):
                session.seq_add(seq, p0, p1, delta)
            case SeqDiv(seq, d, p0, p1):
                session.seq_div(seq, p0, p1, d)
            case Clear(data):
                session.clear(**_flags(data=data))
            case Save():
                self._snapshots[op.slot] = self._save(op)
            case Load():
                self._load(op, history.origins[op.slot].save)
                if edit := follow_up(history, op):
                    self.send(history, edit)
            case Relay():
                self._relay(*history.detour(op))
        return None

    def cannot_send(self, history: History, op: Operation) -> str | None:
        for extra in op.needs().intersection(self._capabilities.extras):
            for method, keywords in _SIGNATURES.get(extra, {}).items():
                try:
                    inspect.signature(getattr(self._session, method)).bind_partial(**dict.fromkeys(keywords))
                except (AttributeError, TypeError):
                    return f"for {extra}, the session needs {method}({', '.join(keywords)})"
        if not isinstance(op, Load | Relay):
            return None
        if op.slot not in history.slots:
            replaced = op.slot in history.origins
            return "a later save on the device has replaced it" if replaced else "nothing was saved in this slot"
        if isinstance(op, Load) and op.damages and not isinstance(self._snapshots[op.slot], _BYTES):
            return "only a snapshot of bytes can be damaged"
        return None

    def _abort_and_resume(self, batch: Any, after: int) -> None:
        n_asked = itertools.count()
        try:
            self._session.decode(batch, abort=lambda: next(n_asked) >= after)
        except Aborted:
            kept = {seqs: self._session.bounds(seqs[0])[1] for seqs in set(batch.seqs)}
            if rest := [row for row, seqs in enumerate(batch.seqs) if batch.positions[row] > kept[seqs]]:
                self._session.decode(batch.only(rest))

    def _save(self, op: Save) -> Any:
        if not op.file:
            return self._session.save(op.seq, **_flags(partial=op.partial, on_device=op.device))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "state")
            self._session.save_file(op.seq, path)
            return path.read_bytes()

    def _load(self, op: Load, save: Save) -> None:
        snapshot = _damaged(self._snapshots[op.slot], op)
        if not save.file:
            self._session.load(op.seq, snapshot, **_flags(partial=save.partial, on_device=save.device))
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "state")
            path.write_bytes(snapshot)
            self._session.load_file(op.seq, path)

    def _relay(self, there: History, load: Load, save: Save) -> None:
        assert self._open_other is not None
        with contextlib.closing(Driver(self._open_other(there.options), self._capabilities)) as other:
            other._snapshots = self._snapshots
            other.send(there, load)
            other.send(there, save)

    def bounds(self, n_seq: int) -> list[tuple[int, int]]:
        return [self._session.bounds(seq) for seq in range(n_seq)] if hasattr(self._session, "bounds") else []

    def close(self) -> None:
        if hasattr(self._session, "close"):
            self._session.close()


def _flags(**flags: bool) -> dict[str, bool]:
    """Only those that are set, as a session without the extra takes no such argument."""
    return {name: True for name, value in flags.items() if value}


def _damaged(snapshot: Any, op: Load) -> Any:
    snapshot = snapshot[: -op.cut] if op.cut else snapshot
    if not op.needs():
        return snapshot
    data = bytearray(snapshot)
    if op.flip is not None and data:
        data[op.flip % len(data)] ^= 1
    return bytes(data) + bytes(op.pad)
