"""A memory: it keeps every recurrent state of every token, so any rewind works."""

import dataclasses

import numpy as np

import kvcheck
from kvengine import MemoryFull, ext


class Journal:
    name = "journal"

    def __init__(self, setup):
        self.state_layers = [spec.layer for spec in setup.spec.states]
        self.size, self.rows = 4096, [np.zeros(0, np.int64)] * setup.options.n_seq_max
        self.states = {}
        for spec in setup.spec.states:
            name = f"blk.{spec.layer}.{spec.name}"
            self.states[name] = ext.Storage(name, (self.size, *spec.shape), part="state")

    def tensors(self):
        return list(self.states.values())

    def recur(self, g, layer, state, recurrence, inputs, weights):
        def scan(xp, out, states, read, write, *operands):
            for t in range(len(out)):
                old = states[read[t : t + 1]] if read[t] >= 0 else xp.zeros_like(states[:1])
                tokens = [x[t : t + 1] for x in operands[: len(inputs)]]
                states[write[t : t + 1]], out[t : t + 1] = recurrence.step(xp, old, *tokens, *operands[len(inputs) :])

        op = ext.Op(recurrence.name, scan, lambda *_: recurrence.shape(*(x.shape for x in inputs)), writes=True)
        rows = [g.input(name, (ext.TOKENS,), np.int64) for name in ("journal.read", "journal.write")]
        return g.apply(op, g.stored(self.states[f"blk.{layer}.{state}"]), *rows, *inputs, *weights)

    def draft(self, positions):
        return JournalDraft(self)

    def first_held(self, seq):
        return 0

    def save(self, seqs):
        return {f"{name}.{i}": s.array[self.rows[seq]] for name, s in self.states.items() for i, seq in enumerate(seqs)}

    def poison(self):
        """With poison=True, this would overwrite the rows that no sequence holds."""


class JournalDraft:
    def __init__(self, journal):
        self.journal, self.rows, self.writes = journal, list(journal.rows), []

    def take(self, n):
        free = np.setdiff1d(np.arange(self.journal.size), np.concatenate(self.rows))[:n]
        if len(free) < n:
            raise MemoryFull("the journal is full")
        return free

    def append(self, runs):
        read, write = [], []
        for run in runs:
            new = self.take(len(run.rows))
            read += [[-1, *self.rows[run.seqs[0]]][-1], *new[:-1]]
            write += list(new)
            for seq in run.seqs:
                self.rows[seq] = np.append(self.rows[seq], new)
        return {"journal.read": np.array(read), "journal.write": np.array(write)}

    def remove(self, seq, span):
        self.rows[seq] = np.delete(self.rows[seq], span)

    def copy(self, src, dst, span):
        self.rows[dst] = self.rows[src][span]

    def move(self, seq, deltas):
        """A state does not depend on positions."""

    def load(self, seqs, saved):
        for i, seq in enumerate(seqs):
            arrays = {name: saved[f"{name}.{i}"] for name in self.journal.states}
            self.rows[seq] = self.take(len(next(iter(arrays.values()))))
            self.writes += [(name, self.rows[seq], array) for name, array in arrays.items()]

    def apply(self):
        self.journal.rows = self.rows
        for name, rows, array in self.writes:
            self.journal.states[name].array[rows] = array


@ext.register
class JournalMamba(type(ext.find_architecture("mamba2"))):
    name = "journal-mamba"
    hf_type = None

    def create_memory(self, hp):
        return dataclasses.replace(super().create_memory(hp), compose=lambda setup: [Journal(setup)])


def test_journal():
    assert kvcheck.check("engine", "journal-mamba", examples=10, poison=False).reached["rewind"] > 0
