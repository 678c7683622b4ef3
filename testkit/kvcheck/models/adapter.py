"""A LoRA adapter for a tiny model."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvcheck.models.weights import random_values
from kvcheck.models.writing import draft_of, format_of
from kvengine import Model, ModelError
from kvengine.ext import HostArray, Role, Weight, gguf_writer, write_tensors

RANK = 4
_ADAPTED = ("attn_v", "attn_output", "ssm_out", "ffn_down", "time_mix_output")
"""Each format lays these out alike. Through them an adapter changes all that later layers keep."""


@dataclass(frozen=True, eq=False)
class Adapter:
    model: Model
    factors: Mapping[Weight, tuple[HostArray, HostArray]]
    """For each adapted weight, A and B. Their product is added to it."""

    def merged(self, scale: float = 1.0) -> Model:
        """The model as it is under the adapter, and so the oracle for that."""

        def values(weight: Weight) -> HostArray:
            if weight not in self.factors:
                return self.model.weights[weight.name]
            a, b = self.factors[weight]
            changed: HostArray = self.model.weights[weight.name] + scale * (b.astype(np.float64) @ a)
            return changed

        return Model(self.model.architecture, self.model.hparams, values, tokenizer=self.model.tokenizer)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        """As GGUF if `path` ends in .gguf, and else as a folder for peft."""
        if dtype != "f32":
            raise ModelError(f"an adapter is written in f32, not {dtype}")
        with draft_of(Path(path), "adapter", model_format := format_of(Path(path))) as draft:
            (self._write_gguf if model_format == "gguf" else self._write_folder)(draft)

    def _write_gguf(self, path: Path) -> None:
        names = self.model.architecture.gguf_names
        with gguf_writer(path, self.model.arch, "f32") as writer:
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", RANK)
            for weight, pair in self.factors.items():
                for letter, factor in zip("ab", pair, strict=True):
                    writer.add_tensor(f"{names.get(weight.name, weight.name)}.lora_{letter}", factor)

    def _write_folder(self, folder: Path) -> None:
        if self.model.architecture.hf_type is None:
            raise ModelError(f"{self.model.arch} has no Hugging Face format; use a .gguf file")
        modules = {str(weight.hf).removesuffix(".weight"): pair for weight, pair in self.factors.items()}
        tensors = {
            f"base_model.model.{module}.lora_{letter}.weight": factor
            for module, pair in modules.items()
            for letter, factor in zip("AB", pair, strict=True)
        }
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": RANK}
        folder.mkdir()
        text = json.dumps(config | {"target_modules": [*modules]}, indent=2)
        (folder / "adapter_config.json").write_text(text + "\n", encoding="utf-8")
        write_tensors(folder / "adapter_model.safetensors", tensors, "f32")


def tiny_adapter(model: Model, seed: int = 0) -> Adapter:
    """A LoRA adapter with random weights. The same arguments give the same bytes everywhere."""
    factors = {}
    for weight in model.declarations:
        kind = weight.name.split(".")[-2]
        if kind in _ADAPTED and len(weight.shape) == 2 and _is_a_module(weight, model):
            shapes = {"a": (RANK, weight.shape[1]), "b": (weight.shape[0], RANK)}
            a, b = (random_values(Weight(f"{weight.name}.{k}", v, Role.PROJECTION), seed) for k, v in shapes.items())
            factors[weight] = a, b / 2
    if not factors:
        raise ModelError(f"a {model.arch} has no weight that both peft and llama.cpp can adapt")
    return Adapter(model, factors)


def _is_a_module(weight: Weight, model: Model) -> bool:
    """Whether Hugging Face has it as a tensor of its own, and as it is or transposed."""
    values = model.weights[weight.name]
    stored = weight.transform.to_hf(values)
    is_alone = weight.hf is None or sum(other.hf == weight.hf for other in model.declarations) == 1
    return is_alone and not weight.unused and (np.array_equal(stored, values) or np.array_equal(stored.T, values))


ADAPTERS = {"p": (0, 1.0), "q": (1, 1.0), "r": (0, 0.5)}
"""What a request means by each name: the seed of a `tiny_adapter`, and its scale."""


@functools.lru_cache(maxsize=16)
def adapted(model: Model, name: str | None) -> Model:
    if name is None:
        return model
    seed, scale = ADAPTERS[name]
    return tiny_adapter(model, seed).merged(scale)
