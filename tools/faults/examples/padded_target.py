"""A small recurrent engine that pads its batches, for the faults that a cache of cells cannot have."""

import numpy as np

from kvcheck import Capabilities, Duty, Rule, Unsupported
from kvcheck.oracle.eager import EagerGraph

PAD = 0


class PaddedGraph(EagerGraph):
    """Its tokens are those of a (sequences, longest) batch, row by row."""

    def __init__(self, model, states, runs):
        longest = max(map(len, runs.values()))
        self.real = np.array([[t < len(run) for t in range(longest)] for run in runs.values()])
        tokens = [token for run in runs.values() for token in [*run, *[PAD] * (longest - len(run))]]
        super().__init__(model, tokens, [0] * len(tokens))
        self.states = [states.setdefault(seq, {}) for seq in runs]

    def recur(self, layer, state, recurrence, *inputs, weights=()):
        shape = next(spec.shape for spec in self.model.memory_spec.states if (spec.layer, spec.name) == (layer, state))
        current = np.array([own.get((layer, state), np.zeros(shape)) for own in self.states])
        inputs, outputs = [x.reshape(*self.real.shape, *x.shape[1:]) for x in inputs], []
        for t, real in enumerate(self.real.T):
            following, output = recurrence.step(np, current, *(x[:, t] for x in inputs), *weights)
            current = np.where(real.reshape(-1, *[1] * len(shape)), following, current)
            outputs.append(output)
        for own, last in zip(self.states, current, strict=True):
            own[layer, state] = last
        return np.stack(outputs, axis=1).reshape(self.real.size, *outputs[0].shape[1:])

    def attend(self, *args, **kwargs):
        raise Unsupported("this engine has no attention")


class PaddedSession:
    def __init__(self, model):
        self.model = model
        self.clear()

    def clear(self):
        self.states = {}

    def decode(self, batch):
        runs, places = {}, []
        for (seq,), token in zip(batch.seqs, batch.tokens, strict=True):
            runs.setdefault(seq, []).append(token)
            places.append((list(runs).index(seq), len(runs[seq]) - 1))
        logits = PaddedGraph(self.model, self.states, runs).logits().reshape(len(runs), -1, self.model.n_vocab)
        return np.array([logits[place] for place in places])[batch.logits]


class PaddedTarget:
    name = "padded"

    def capabilities(self, model, options):
        def unchecked(history, op, verdict):
            return verdict.duty is not Duty.MUST_ACCEPT or any(len(f.seqs) > 1 for f in getattr(op, "feeds", ()))

        rule = Rule("it checks nothing, and a token has one sequence", unchecked)
        return Capabilities(ops=("decode", "clear"), options={"n_ctx": (32,)}, preconditions=[rule])

    def open(self, model, options):
        return PaddedSession(model)
