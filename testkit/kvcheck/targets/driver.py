"""Turning a case's operations into calls of a session."""

from typing import Any

import numpy as np

from kvcheck.cases.decode import Decode
from kvcheck.cases.image import embedding
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Clear, Load, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.errors import UsageError
from kvcheck.oracle.history import History
from kvcheck.targets.protocol import Capabilities, Session
from kvengine import Batch, Patch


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


class Driver:
    def __init__(self, session: Session, capabilities: Capabilities) -> None:
        if missing := [name for name in capabilities.ops if not callable(getattr(session, name, None))]:
            raise UsageError(
                f"the adapter's {type(session).__name__} has no method {', '.join(missing)}: "
                "add it, or leave the operation out of Capabilities(ops=...)"
            )
        self._session = session
        self._snapshots: dict[int, Any] = {}

    def send(self, history: History, op: Operation) -> Any:
        """A decode returns its logits."""
        session = self._session
        match op:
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
            case Clear():
                session.clear()
            case Save(seq, slot):
                self._snapshots[slot] = session.save(seq)
            case Load(seq, slot, cut):
                session.load(seq, self._snapshots[slot][:-cut] if cut else self._snapshots[slot])
        return None

    def cannot_load(self, op: Load) -> str | None:
        if op.slot not in self._snapshots:
            return "nothing was saved in this slot"
        if op.cut and not isinstance(self._snapshots[op.slot], bytes | bytearray | memoryview | np.ndarray):
            return "only a snapshot of bytes can be damaged"
        return None

    def bounds(self, n_seq: int) -> list[tuple[int, int]]:
        return [self._session.bounds(seq) for seq in range(n_seq)] if hasattr(self._session, "bounds") else []

    def close(self) -> None:
        if hasattr(self._session, "close"):
            self._session.close()
