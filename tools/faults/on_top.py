"""Faults planted in an adapter's calls, on top of a real engine's own. `ENGINE+FAULT` names such a target."""

import collections
import dataclasses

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


def with_tokens_changed(change):
    """`change(tokens, batch)` edits the list in place."""

    def decode(session, batch):
        change(tokens := list(batch.tokens), batch)
        return session.inner.decode(dataclasses.replace(batch, tokens=tokens))

    return {"decode": decode}


def swaps_two_in_a_long_batch(tokens, batch):
    if len(tokens) > 16:
        tokens[7], tokens[8] = tokens[8], tokens[7]


def mistakes_a_late_single_token(tokens, batch):
    if len(tokens) == 1 and (batch.positions[0] or 0) >= 32:
        tokens[0] ^= 1


def gives_the_third_sequence_the_first_token(tokens, batch):
    if len(order := list(dict.fromkeys(batch.seqs))) > 2:
        tokens[list(batch.seqs).index(order[2])] = tokens[0]


def changed_arguments(name, change):
    return {name: lambda session, *arguments: getattr(session.inner, name)(*change(*arguments))}


def saves_each_sequence_once(session, seq):
    return session.snapshots.setdefault(seq, session.inner.save(seq))


SUBTLE = {
    "swapped-tokens": with_tokens_changed(swaps_two_in_a_long_batch),
    "late-token-mistaken": with_tokens_changed(mistakes_a_late_single_token),
    "third-sequence-mistaken": with_tokens_changed(gives_the_third_sequence_the_first_token),
    "hole-one-short": changed_arguments("seq_rm", lambda seq, p0, p1: (seq, p0, p1 - 1 if p0 and p1 else p1)),
    "copy-from-the-start": changed_arguments("seq_cp", lambda src, dst, p0, p1: (src, dst, None, p1)),
    "shift-spares-the-first": changed_arguments(
        "seq_add", lambda seq, p0, p1, by: (seq, p0 + 1 if p0 and by > 1 else p0, p1, by)
    ),
    "far-shift-one-short": changed_arguments("seq_add", lambda seq, p0, p1, by: (seq, p0, p1, by - (by > 4))),
    "divide-by-two": changed_arguments("seq_div", lambda seq, p0, p1, d: (seq, p0, p1, min(d, 2))),
    "keeps-the-first": changed_arguments("seq_keep", lambda seq: (seq % 2,)),
    "stale-snapshot": {"save": saves_each_sequence_once},
}
"""Each needs particular arguments, and several lie in calls where llama.cpp has faults of its own."""


class Session:
    def __init__(self, inner, changes):
        self.inner, self.changes, self.calls, self.snapshots = inner, changes, set(), {}

    def __getattr__(self, name):
        own = getattr(self.inner, name)

        def call(*arguments, **keywords):
            is_changed = name in self.changes and not keywords
            result = self.changes[name](self, *arguments) if is_changed else own(*arguments, **keywords)
            self.calls.add(name)
            return result

        return call


class Planted:
    def __init__(self, engine, fault):
        self.inner, self.changes = kvcheck.load_target(engine), (FAULTS | SUBTLE | {"nothing": {}})[fault]
        for name in ("name", "version", "isolated", "model_format", "build", "capabilities"):
            setattr(self, name, getattr(self.inner, name, None))

    def open(self, model, options):
        return Session(self.inner.open(model, options), self.changes)


def __getattr__(name):
    if "+" not in name:
        raise AttributeError(name)
    return Planted(*name.split("+"))
