"""Gives one of vLLM's language models an image encoder, in the way that a plug-in adds a model.

An image has any number of patches. Each is encoded as some token is embedded, so the encoder needs no weights.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.inputs.engine import mm_input
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY, processing
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange


def patches_of(picture: int, length: int) -> list[int]:
    return [(40 + 7 * picture + 3 * i) % 100 for i in range(length)]


def with_images(prompt: Mapping[str, Any], images: Sequence[Sequence[int]]) -> Any:
    """As a model's processor would hand the prompt on. Each image is a start, a length and a picture's number."""
    patches = {"patches": [torch.tensor(patches_of(picture, length)) for _, length, picture in images]}
    return mm_input(
        mm_kwargs=MultiModalKwargsItems.from_hf_inputs(patches, {"patches": MultiModalFieldConfig.batched("image")}),
        mm_hashes={"image": [f"{picture}-{length}" for _, length, picture in images]},
        mm_placeholders={"image": [PlaceholderRange(start, length) for start, length, _ in images]},
        **prompt,
    )


def let_see(architecture: str, image_size: int) -> None:
    """For the engines that start from now on. With a size of 0, the model is vLLM's own again."""
    ModelRegistry.models[architecture] = own = _own_entry(architecture)
    if image_size:
        ModelRegistry.register_model(architecture, _seeing(own.load_model_cls(), image_size))


@functools.cache
def _own_entry(architecture: str) -> Any:
    return ModelRegistry.models[architecture]


class _Processor(processing.BaseMultiModalProcessor):  # type: ignore[misc]
    """It has no work, since prompts come processed."""

    requires_tokenizer = False

    def _get_mm_fields_config(self, *_: Any) -> None: ...

    def _get_prompt_updates(self, *_: Any) -> None: ...


def _seeing(language_model: Any, image_size: int) -> Any:
    class Limits(processing.BaseProcessingInfo):  # type: ignore[misc]
        def get_supported_mm_limits(self) -> dict[str, None]:
            return {"image": None}

        def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> dict[str, int]:
            return {"image": image_size}

    class Seeing(language_model, SupportsMultiModal):  # type: ignore[misc]
        embed_input_ids = SupportsMultiModal.embed_input_ids

        def get_language_model(self) -> Any:
            return super()

        def embed_multimodal(self, patches: Any) -> list[Any]:
            return [*map(super().embed_input_ids, patches)]

    return MULTIMODAL_REGISTRY.register_processor(_Processor, info=Limits, dummy_inputs=lambda info: None)(Seeing)
