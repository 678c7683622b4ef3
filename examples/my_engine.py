"""A whole Llama engine in NumPy, with a list of keys and values for each layer of each sequence, and its adapter."""

import numpy as np

import kvcheck


class Llama:
    def __init__(self, model):
        self.hp, self.weights = model.hparams, model.weights

    def step(self, token, pos, cache):
        hp, x = self.hp, self.weights["token_embd.weight"][token]
        for i, past in enumerate(cache):
            h = self.norm(x, f"blk.{i}.attn_norm")
            q, k, v = (self.linear(h, f"blk.{i}.attn_{name}").reshape(-1, hp.head_dim) for name in "qkv")
            past.append((self.rope(k, pos), v))
            keys, values = (np.repeat(each, hp.n_head // hp.n_head_kv, axis=1) for each in zip(*past, strict=True))
            scores = np.exp(np.einsum("hd,nhd->hn", self.rope(q, pos), keys) / np.sqrt(hp.head_dim))
            seen = np.einsum("hn,nhd->hd", scores / scores.sum(axis=1, keepdims=True), values)
            x = x + self.linear(seen.ravel(), f"blk.{i}.attn_output")
            h = self.norm(x, f"blk.{i}.ffn_norm")
            gate, up = self.linear(h, f"blk.{i}.ffn_gate"), self.linear(h, f"blk.{i}.ffn_up")
            x = x + self.linear(gate / (1 + np.exp(-gate)) * up, f"blk.{i}.ffn_down")
        return self.linear(self.norm(x, "output_norm"), "token_embd" if hp.tied else "output")

    def linear(self, x, name):
        return self.weights[f"{name}.weight"] @ x

    def norm(self, x, name):
        return x / np.sqrt(np.mean(x * x) + self.hp.eps) * self.weights[f"{name}.weight"]

    def rope(self, x, pos):
        turns = np.exp(1j * pos * self.hp.rope_base ** -np.linspace(0, 1, x.shape[1] // 2, endpoint=False))
        return (x.astype(float).view(complex) * turns).view(float)


# The adapter starts here.
class Session:
    def __init__(self, model, options):
        self.engine = Llama(model)
        self.caches = [[[] for _ in range(model.hparams.n_layer)] for _ in range(options.n_seq_max)]

    def decode(self, batch):
        steps = zip(batch.tokens, batch.positions, batch.seqs, strict=True)
        return [self.engine.step(token, pos, self.caches[seq]) for token, pos, (seq,) in steps]

    def seq_rm(self, seq, p0, p1):
        self.caches[seq] = [past[: p0 or 0] for past in self.caches[seq]]

    def seq_cp(self, src, dst, p0, p1):
        self.caches[dst] = [past.copy() for past in self.caches[src]]


class MyTarget:
    name, open = "my-engine", Session

    def capabilities(self, model, options):
        return kvcheck.dense_capabilities(("decode", "seq_rm", "seq_cp"), hparams={"rope_scaling": "none"})


def test_my_engine():
    assert not kvcheck.check(MyTarget, "llama", examples=10).other_arithmetic
