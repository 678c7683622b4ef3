"""A small engine whose caches are ring buffers, for the faults that a cache of cells cannot have."""

import copy

import numpy as np

from kvcheck import Capabilities, Duty, Refused, Rule, Unsupported
from kvcheck.oracle.eager import EagerGraph
from kvcheck.oracle.reference import rotated


class Ring:
    def __init__(self, size):
        self.items = [None] * size
        self.cursor = 0
        self.length = 0

    def push(self, item):
        self.items[self.cursor] = item
        self.cursor = (self.cursor + 1) % len(self.items)
        self.length = min(self.length + 1, len(self.items))

    def read(self):
        return self.items[: self.length]

    def clone(self):
        twin = copy.copy(self)
        twin.items = self.items.copy()
        return twin


class RingGraph(EagerGraph):
    def __init__(self, model, rings, token, position):
        super().__init__(model, [token], [position])
        self.rings = rings

    def attend(self, layer, q, k, v, sinks=None):
        spec, ring = self.model.memory_spec.attention[layer], self.rings[layer]
        ring.push((rotated(spec.rope, k, self.positions())[0], v[0]))
        keys, values = (np.repeat(each, q.shape[1] // spec.n_head_kv, 1) for each in zip(*ring.read(), strict=True))
        scores = np.exp(np.einsum("hd,nhd->hn", rotated(spec.rope, q, self.positions())[0], keys) * spec.scale)
        return np.einsum("hn,nhd->hd", scores / scores.sum(-1, keepdims=True), values)[None]

    def recur(self, *args, **kwargs):
        raise Unsupported("this engine has no recurrent state")


class RingSession:
    def __init__(self, model):
        self.model = model
        self.clear()

    def clear(self):
        self.rings = {}

    def _rings(self, seq):
        layers = self.model.memory_spec.attention
        return self.rings.setdefault(seq, [Ring(layer.window.size if layer.window else 512) for layer in layers])

    def decode(self, batch):
        steps = zip(batch.seqs, batch.tokens, batch.positions, strict=True)
        rows = [RingGraph(self.model, self._rings(seq), token, pos).logits()[0] for (seq,), token, pos in steps]
        return np.array(rows)[batch.logits]

    def seq_cp(self, src, dst, p0, p1):
        if (p0, p1) != (None, None):
            raise Refused("only whole sequences can be copied")
        self.rings[dst] = [ring.clone() for ring in self._rings(src)]


class RingTarget:
    name = "ring"

    def capabilities(self, model, options):
        def unchecked(history, op, verdict):
            return verdict.duty is not Duty.MUST_ACCEPT or any(len(f.seqs) > 1 for f in getattr(op, "feeds", ()))

        return Capabilities(
            ops=("decode", "seq_cp", "clear"),
            options={"n_ctx": (48,)},
            preconditions=[Rule("it checks nothing, and a token has one sequence", unchecked)],
            refusals=[Rule("it copies no ranges", lambda history, op, verdict: op.name == "seq_cp")],
        )

    def open(self, model, options):
        return RingSession(model)
