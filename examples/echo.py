"""An architecture: sliding-window attention in the even layers, and a new recurrent mixer in the odd ones."""

from dataclasses import dataclass

import kvcheck
from kvengine import ext


@dataclass(frozen=True)
class EchoParams(ext.RopeParams):
    window: int = ext.hparam(4, gguf="attention.sliding_window", draws=(2, 8))
    n_echo: int = ext.hparam(16, gguf="echo.state_size")


def echo_step(xp, state, x):  # one token of several sequences; xp is NumPy or CuPy
    return 0.9 * state + x, xp.tanh(state)


class EchoMixer(ext.Block):
    def __init__(self, at, hp):
        self.project = ext.Linear(at("echo_in"), hp.n_embd, hp.n_echo)
        self.out = ext.Linear(at("echo_out"), hp.n_echo, hp.n_embd)
        self.state = ext.StateSpec(at.layer, "echo", (hp.n_echo,))

    def __call__(self, g, x):
        x = self.project(g, x)
        return self.out(g, g.recur(self.state.layer, "echo", ext.Recurrence("echo", echo_step), x))


@ext.register
class Echo(ext.Decoder):
    name = "echo"
    hparams = EchoParams

    def layer(self, hp, at):
        if at.layer % 2:
            mixer = EchoMixer(at, hp)
        else:
            mixer = ext.SelfAttention(at, hp, rope=hp.rope(), window=ext.Window(hp.window))
        return ext.Chain(
            ext.Residual(self.norm(hp, at("attn_norm")), mixer),
            ext.Residual(self.norm(hp, at("ffn_norm")), ext.GatedMLP(at, hp.n_embd, 96)),
        )


def test_echo():
    result = kvcheck.check("engine", "echo", examples=10, backend="simulated")
    assert (result.memory, result.oracle) == ("hybrid", "exact")
