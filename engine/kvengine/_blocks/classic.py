"""What the models of GPT-2's time share: layer norms, biases everywhere, and one key head for each query head."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvengine._blocks.attention import AttentionParams
from kvengine._blocks.basic import LayerNorm
from kvengine._blocks.block import Block, Name
from kvengine._blocks.decoder import Decoder
from kvengine._spec.hparams import Codec, HParams, amend, hparam


@dataclass(frozen=True)
class ClassicParams(AttentionParams):
    """List it first among the bases."""

    heads_fill_width = True

    eps: float = amend(HParams, "eps", gguf="attention.layer_norm_epsilon", hf="layer_norm_epsilon", absent=1e-5)
    n_head_kv: int = amend(AttentionParams, "n_head_kv", 4, hf=Codec(lambda file: None), draws=())
    n_ff: int = hparam(256, gguf="feed_forward_length", hf="intermediate_size", absent=lambda hp: 4 * hp["n_embd"])

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        derived = super().following(values, given)
        return derived | {"n_head_kv": values["n_head"], "n_ff": 4 * derived.get("n_embd", values["n_embd"])}

    def check(self) -> None:
        self.require("n_head_kv", self.n_head, "this architecture has a key head for each query head")
        super().check()


P = TypeVar("P", bound=ClassicParams)


class ClassicDecoder(Decoder[P]):
    def norm(self, hp: P, at: Name) -> Block:
        return LayerNorm(at, hp.n_embd, hp.eps)
