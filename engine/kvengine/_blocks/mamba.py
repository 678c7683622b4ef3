"""The mixer of the first Mamba, and its hyperparameters."""

from dataclasses import dataclass
from typing import Any

from kvengine._blocks.attention import OUTPUT_GAIN
from kvengine._blocks.basic import Linear, RMSNorm
from kvengine._blocks.block import Block, Chain, Name
from kvengine._blocks.state_space import LOG_RATE, SSM, CausalConv, StateSpaceParams
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Codec, Source, hparam
from kvengine._spec.memory import StateSpec
from kvengine._spec.weights import Role


def dt_rank_under(key: str) -> Codec:
    """Hugging Face's spelling of `MambaParams.dt_rank`, which may be "auto"."""

    def read(file: Source) -> Any:
        rank = file.values.get(key, "auto")
        return -(-file.values["hidden_size"] // 16) if rank == "auto" else rank

    return Codec(read, lambda hp: {key: hp.dt_rank})


@dataclass(frozen=True)
class MambaParams(StateSpaceParams):
    dt_rank: int = hparam(8, gguf="ssm.time_step_rank", hf=dt_rank_under("mamba_dt_rank"))


class MambaMixer(Block):
    """The first Mamba, with a rate of decay for each number in the state. `normed` adds Jamba's three norms."""

    def __init__(self, at: Name, hp: MambaParams, *, normed: bool = False) -> None:
        d_inner = hp.d_inner
        self.widths = (hp.dt_rank, hp.d_state, hp.d_state)
        self.project = Linear(at("ssm_in", "in_proj"), hp.n_embd, 2 * d_inner)
        self.conv = CausalConv(at("ssm_conv1d", "conv1d"), d_inner, hp.d_conv)
        self.select = Linear(at("ssm_x", "x_proj"), d_inner, sum(self.widths))
        self.norms = [
            RMSNorm(at(f"ssm_{name}_norm", f"{name}_layernorm"), width, hp.eps, gain=0.5) if normed else Chain()
            for name, width in zip(("dt", "b", "c"), self.widths, strict=True)
        ]
        self.dt = Linear(at("ssm_dt", "dt_proj"), hp.dt_rank, d_inner, bias=True)
        self.rate = at("ssm_a", "A_log").declare((d_inner, hp.d_state), Role.DECAY, transform=LOG_RATE)
        self.skip = at("ssm_d", "D").declare((d_inner,), Role.NORM)
        self.out = Linear(at("ssm_out", "out_proj"), d_inner, hp.n_embd, gain=OUTPUT_GAIN)
        self.state = StateSpec(at.layer, "ssm", (d_inner, hp.d_state))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        d_inner, d_state = self.state.shape
        x, z = g.split(self.project(g, x), d_inner, d_inner)
        x = g.silu(self.conv(g, x))
        selected = g.split(self.select(g, x), *self.widths)
        dt, b, c = (norm(g, part) for norm, part in zip(self.norms, selected, strict=True))
        dt = g.softplus(self.dt(g, dt))
        y = g.recur(
            self.state.layer,
            "ssm",
            SSM,
            (x * dt).reshape(-1, d_inner, 1),
            g.exp(dt.reshape(-1, d_inner, 1) * g.weight(self.rate.name)),
            b.reshape(-1, 1, d_state),
            c.reshape(-1, d_state, 1),
        )
        return self.out(g, (y.reshape(-1, d_inner) + x * g.weight(self.skip.name)) * g.silu(z))
