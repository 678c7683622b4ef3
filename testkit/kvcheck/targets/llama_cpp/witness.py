"""What a reproducer holds a row of logits against: llama.cpp by a simpler route, and the exact oracle."""

from kvcheck.cases.ops import Decode
from kvcheck.oracle.history import Entry, History, Record, additions
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.replay_script import Script, moved, net_edits
from kvengine import Model
from kvengine.ext import HostArray, MemorySpec


class Witness:
    """Follows a case's decodes, and keeps both answers for each token."""

    def __init__(self, history: History, *, exact: bool) -> None:
        spec = history.model.memory_spec
        self._model = history.model if exact and isinstance(history.model, Model) else None
        self._relative = spec.n_positions == MemorySpec().n_positions and not any(w.chunked for w in spec.windows)
        self._scripts: dict[Record, Script] = {}
        self.logits: dict[Record, HostArray] = {}
        """Empty without an exact oracle."""

    def decoded(self, before: History, op: Decode, after: History) -> None:
        for _, _, past, new in additions(before, op, after):
            records = [entry.record for entry in new]
            if records[0] not in self._scripts:
                self._scripts.update(dict.fromkeys(records, self._continued(past, new)))
                if self._model is not None:
                    self.logits.update(zip(records, reference_logits(self._model, past, new), strict=True))

    def route(self, record: Record) -> Script:
        """Decodes, removals and shifts of one sequence, which end with this token."""
        return self._scripts[record].until(record)

    def _continued(self, past: tuple[Entry, ...], new: tuple[Entry, ...]) -> Script:
        if not past:
            return Script(run=new)
        script = self.route(past[-1].record)
        positions = dict(script.entries)
        offsets = {positions[record] - pos for record, pos in past}
        # Where only distances count, a shift of everything can be left out. Without an oracle to catch a faulty
        # shift that both routes share, a partial one moves the other part.
        offset = max(offsets) if self._relative and (len(offsets) == 1 or self._model is None) else 0
        held = moved(past, offset)
        return script.then(net_edits(script.entries, held), held, moved(new, offset))
