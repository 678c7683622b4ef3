"""Qwen3-Next and Qwen3.5: layers with a gated delta rule, and gated, partly rotated attention after every few."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from kvengine.ext import (
    Block,
    Chain,
    Decoder,
    Experts,
    Format,
    GatedMLP,
    Graph,
    Linear,
    Name,
    Residual,
    RMSNorm,
    Role,
    SelfAttention,
    Sum,
    Tensor,
    register,
)

from .delta_net import DeltaNet
from .params import DeltaParams, Qwen3NextParams, Qwen35Params
from .tiled_delta_net import TiledDeltaNet

P = TypeVar("P", bound=DeltaParams)


class _GatedAttention(SelfAttention):
    """The query projection gives each head a gate as well."""

    def __init__(self, at: Name, hp: DeltaParams) -> None:
        super().__init__(at, hp, rope=hp.rope(), head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, centred=True))
        self.projections[0] = Linear(at("attn_q", "q_proj"), hp.n_embd, 2 * hp.n_head * hp.head_dim)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_head, n_head_kv, d = *self.counts[:2], self.spec.key_width
        q, k, v = (project(g, x) for project in self.projections)
        q, gate = g.split(q.reshape(-1, n_head, 2 * d), d, d)
        k, v = k.reshape(-1, n_head_kv, d), v.reshape(-1, n_head_kv, d)
        return self.output(g, self.attended(g, self.q_norm(g, q), self.k_norm(g, k), v) * g.sigmoid(gate))


class _SharedExpert(GatedMLP):
    def __init__(self, at: Name, hp: Qwen3NextParams) -> None:
        super().__init__(at(hf="shared_expert"), hp.n_embd, hp.n_ff_shared, suffix="_shexp")
        self.share = at("ffn_gate_inp_shexp", "shared_expert_gate").weight.declare(
            (hp.n_embd,), Role.PROJECTION, hf_shape=(1, hp.n_embd)
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return super().__call__(g, x) * g.sigmoid(g.sum(x * g.weight(self.share.name)))


class _DeltaHybrid(Decoder[P]):
    @abstractmethod
    def delta_net(self, hp: P, at: Name) -> Block: ...

    @abstractmethod
    def feed_forward(self, hp: P, at: Name) -> Block: ...

    def layer(self, hp: P, at: Name) -> Block:
        attends = hp.attends(at.layer)
        mixer = _GatedAttention(at(hf="self_attn"), hp) if attends else self.delta_net(hp, at(hf="linear_attn"))
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), mixer),
            Residual(
                self.norm(hp, at("post_attention_norm", "post_attention_layernorm")),
                self.feed_forward(hp, at(hf="mlp")),
            ),
        )

    def norm(self, hp: P, at: Name) -> Block:
        return RMSNorm(at, hp.n_embd, hp.eps, centred=True)

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"ssm.inner_size": hp.n_value_head * hp.d_state}
        return {
            "layer_types": ["full_attention" if hp.attends(i) else "linear_attention" for i in range(hp.n_layer)],
            "linear_value_head_dim": hp.d_state,
            "hidden_act": "silu",
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }


@register
class Qwen3Next(_DeltaHybrid[Qwen3NextParams]):
    name = "qwen3next"
    hf_type = "qwen3_next"
    hf_class = "Qwen3NextForCausalLM"
    # Newer builds add `eps` to the squared length of a query or a key, where transformers always adds 1e-6.
    llama_cpp_prefers: ClassVar[Mapping[str, Any]] = {"eps": 1e-6}
    hparams = Qwen3NextParams

    def delta_net(self, hp: Qwen3NextParams, at: Name) -> Block:
        return DeltaNet(at, hp)

    def feed_forward(self, hp: Qwen3NextParams, at: Name) -> Block:
        return Sum(Experts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used), _SharedExpert(at, hp))

    def courtesy_keys(self, hp: Qwen3NextParams, format: Format) -> Mapping[str, Any]:
        return {"feed_forward_length" if format == "gguf" else "intermediate_size": hp.n_ff_shared}


@register
class Qwen35(_DeltaHybrid[Qwen35Params]):
    name = "qwen35"
    hf_type = "qwen3_5_text"
    hf_class = "Qwen3_5ForCausalLM"
    hparams = Qwen35Params
    llama_cpp_prefers = Qwen3Next.llama_cpp_prefers

    def delta_net(self, hp: Qwen35Params, at: Name) -> Block:
        return TiledDeltaNet(at, hp)

    def feed_forward(self, hp: Qwen35Params, at: Name) -> Block:
        return GatedMLP(at, hp.n_embd, hp.n_ff)
