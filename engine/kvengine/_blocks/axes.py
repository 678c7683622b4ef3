"""Positions with three axes, so that a patch of an image is turned by its row and its column too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvengine._blocks.rotary import RopeParams, hf_rope_value
from kvengine._errors import ModelError
from kvengine._spec.hparams import Codec, hparam
from kvengine._spec.memory import Rope


def _hf_sections(hp: "AxesParams") -> dict[str, Any]:
    groups = ("rope_parameters",) if hp.rope_scaling == "none" else ("rope_parameters", "rope_scaling")
    return {f"{group}.mrope_section": list(hp.rope_sections) for group in groups}


@dataclass(frozen=True)
class AxesParams(RopeParams):
    """The rotated pairs go to the position, the row and the column in turn."""

    rope_sections: tuple[int, ...] = hparam(
        (3, 3, 2),
        gguf=Codec(
            lambda file: file.values["rope.dimension_sections"][:3],
            lambda hp: {"rope.dimension_sections": [*hp.rope_sections, 0]},
        ),
        hf=Codec(lambda file: hf_rope_value(file, "mrope_section"), _hf_sections),
        low=0,
    )

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        n_pairs = int(values["head_dim"] * values.get("rope_fraction", 1)) // 2
        return super().following(values, given) | {"rope_sections": tuple(len(range(i, n_pairs, 3)) for i in range(3))}

    def check(self) -> None:
        super().check()
        if len(self.rope_sections) != 3 or sum(self.rope_sections) != self.rope_width // 2:
            raise ModelError(
                f"rope_sections {list(self.rope_sections)} must share the {self.rope_width // 2} rotated pairs "
                "among three axes"
            )

    def rope(self, *, interleaved: bool = False) -> Rope:
        axes = (i % 3 if i < 3 * self.rope_sections[i % 3] else 0 for i in range(self.rope_width // 2))
        return replace(super().rope(interleaved=interleaved), axes=tuple(axes))
