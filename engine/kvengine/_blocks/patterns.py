"""The hyperparameters that say which layer is of which kind."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvengine._blocks.attention import AttentionParams
from kvengine._errors import ModelError
from kvengine._spec.hparams import Codec, HParams, Source, amend, hparam
from kvengine._spec.memory import Window

_KV_HEADS = "attention.head_count_kv"  # in a hybrid, a list by layer, with 0 where there is no attention


def period_under(key: str, name: str) -> Codec:
    """Hugging Face's spelling of the field `name`, which says that every so-manyth layer has full attention."""

    def read(file: Source) -> Any:
        kinds = file.values.get("layer_types") or []
        if "full_attention" in kinds:
            return kinds.index("full_attention") + 1
        return file.values.get(key) or file.values.get(f"_{key}") or (len(kinds) + 1 if kinds else None)

    return Codec(read, lambda hp: {key: getattr(hp, name)})


def _gguf_period(file: Source) -> Any:
    pattern = file.values["attention.sliding_window_pattern"]
    if not isinstance(pattern, list):
        return pattern
    period = [*pattern, False].index(False) + 1
    if pattern != [(i + 1) % period != 0 for i in range(len(pattern))]:
        raise ModelError("the sliding-window layers do not repeat with a period")
    return period


@dataclass(frozen=True)
class WindowParams(HParams):
    """Layers with a window, and a full one at the end of each period."""

    window: int = hparam(8, gguf="attention.sliding_window", hf="sliding_window", draws=(2, 3, 4, 16))
    window_period: int = hparam(
        2,
        gguf=Codec(_gguf_period, lambda hp: {"attention.sliding_window_pattern": hp.window_period}),
        hf=period_under("sliding_window_pattern", "window_period"),
        absent=2,
    )

    def window_of(self, layer: int) -> Window | None:
        return Window(self.window) if (layer + 1) % self.window_period else None

    def layer_types(self, windowed: str = "sliding_attention") -> list[str]:
        return [windowed if self.window_of(i) else "full_attention" for i in range(self.n_layer)]


def attention_among(other: str, attention: str = "full_attention") -> Codec:
    """Hugging Face's `layer_types` as `HybridParams.attention_layers`."""
    return Codec(
        lambda file: [i for i, kind in enumerate(file.values["layer_types"]) if kind in (attention, "full_attention")],
        lambda hp: {"layer_types": [attention if i in hp.attention_layers else other for i in range(hp.n_layer)]},
    )


@dataclass(frozen=True)
class HybridParams(AttentionParams):
    """Attention in some layers, and a recurrent state in the others. List it first among the bases."""

    n_layer: int = amend(HParams, "n_layer", 3)
    n_head_kv: int = amend(AttentionParams, "n_head_kv", gguf=Codec(lambda file: max(file.values[_KV_HEADS])))
    attention_layers: tuple[int, ...] = hparam(
        (1,),
        gguf=Codec(
            lambda file: [i for i, n in enumerate(file.values[_KV_HEADS]) if n],
            lambda hp: {_KV_HEADS: [hp.n_head_kv * (i in hp.attention_layers) for i in range(hp.n_layer)]},
        ),
        hf=attention_among("mamba", "attention"),
        low=0,
        draws=((0, 2),),
    )

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        return super().following(values, given) | ({"attention_layers": (0,)} if values["n_layer"] == 1 else {})

    def check(self) -> None:
        super().check()
        self.require_layers("attention_layers")
        if not self.attention_layers:
            raise ModelError("attention_layers must name at least one layer")
