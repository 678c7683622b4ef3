"""Faults planted in an adapter's calls, on top of a real engine's own. `ENGINE+FAULT` names such a target."""

import collections

import numpy as np

import kvcheck


def spoiled_when(condition, spoil=lambda rows: rows * 1.5):
    """The logits go wrong where `condition(calls so far, the positions of each sequence in the batch)` holds."""

    def decode(session, batch):
        positions = collections.defaultdict(list)
        for seqs, pos in zip(batch.seqs, batch.positions, strict=True):
            positions[seqs].append(pos)
        rows = np.asarray(session.inner.decode(batch))
        return spoil(rows) if rows.size and condition(session.calls, list(positions.values())) else rows

    return {"decode": decode}


def continues_with_several(calls, runs):
    return any(run[0] and len(run) > 1 for run in runs)


def repeats_a_token(session, batch):
    tokens = list(batch.tokens)
    if len(tokens) > 2 and batch.positions[0] and 0 <= min(tokens) <= max(tokens) < 256:
        tokens[1] = tokens[0]
    return session.inner.decode(type(batch)(tokens, batch.seqs, batch.positions, batch.logits))


FAULTS = {
    "reversed-continuation": spoiled_when(continues_with_several, lambda rows: rows[::-1]),
    "scaled-continuation": spoiled_when(continues_with_several),
    "repeated-token": {"decode": repeats_a_token},
    "rolled-batch": spoiled_when(lambda calls, runs: len(runs) > 1, lambda rows: np.roll(rows, 1, axis=0)),
    "uneven-batch": spoiled_when(lambda calls, runs: len(set(map(len, runs))) > 1),
    "late-single-token": spoiled_when(lambda calls, runs: any(len(run) == 1 and run[0] > 12 for run in runs)),
    **{
        f"after-{name}": spoiled_when(lambda calls, runs, name=name: name in calls)
        for name in ("seq_rm", "seq_cp", "seq_keep", "seq_add", "seq_div", "load", "clear")
    },
    "removal-ignored": {"seq_rm": lambda session, seq, p0, p1: None},
    "copy-ignored": {"seq_cp": lambda session, *arguments: None},
    "load-ignored": {"load": lambda session, seq, snapshot: None},
    "shift-one-too-far": {
        "seq_add": lambda session, seq, p0, p1, by: session.inner.seq_add(seq, p0, p1, by + (by > 0))
    },
}


class Session:
    def __init__(self, inner, changes):
        self.inner, self.changes, self.calls = inner, changes, set()

    def __getattr__(self, name):
        own = getattr(self.inner, name)

        def call(*arguments):
            result = self.changes[name](self, *arguments) if name in self.changes else own(*arguments)
            self.calls.add(name)
            return result

        return call


class Planted:
    def __init__(self, engine, fault):
        self.inner, self.changes = kvcheck.load_target(engine), FAULTS[fault]
        for name in ("name", "version", "isolated", "model_format", "build", "capabilities"):
            setattr(self, name, getattr(self.inner, name, None))

    def open(self, model, options):
        return Session(self.inner.open(model, options), self.changes)


def __getattr__(name):
    if "+" not in name:
        raise AttributeError(name)
    return Planted(*name.split("+"))
