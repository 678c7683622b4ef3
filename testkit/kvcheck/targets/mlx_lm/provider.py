"""mlx-lm's own model provider, which chooses the adapter and names the model for the prompt cache."""

import argparse
import functools
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx_lm import server, utils

from kvcheck.ext import Letters

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else '<|patch|>' }}{% endfor %}"
    "{% endif %}{% endfor %}"
    "{% if not add_generation_prompt %}</think>{% endif %}"
)
"""It adds nothing to a prompt. The server finds a system message's end by what follows it in a chat that is over."""
_NAMES = {255: "</think>", 260: "<|image_start|>", 261: "<|image_end|>", 262: "<|patch|>"}
PATCH = 4
"""The side of the square that an image has a token for, in pixels."""
_VISION = {"processor_type": "muse_spark", "vision_config": {"patch_size": PATCH, "merge_size": 1}}
_DEFAULTS: dict[str, Any] = {
    "adapter_path": None,
    "chat_template": "",
    "chat_template_args": {},
    "use_default_chat_template": False,
    "trust_remote_code": False,
    "pipeline": False,
    "kv_bits": None,
    "kv_group_size": 64,
    "quantized_kv_start": 0,
}


def letters_for(options: Mapping[str, Any]) -> Letters:
    """Token 1 is common in prompts. Near the end of a chat, the server takes `<think>` for the start of a segment."""
    return Letters(_NAMES | {1: "<think>"} if options["thinking"] else _NAMES)


def tokenizer_in(folder: Path, options: Mapping[str, Any]) -> Path:
    return folder / ("thinking-tokenizer" if options["thinking"] else "tokenizer")


class Provider(server.ModelProvider):  # type: ignore[misc]
    """It reads each model and adapter from the disk only once."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        """The folder has a `model`, a tokenizer and, if the options need it, a `draft`."""
        self._tokenizer, self._sees = tokenizer_in(folder, options), options["vision"]
        draft = str(folder / "draft") if options["n_draft"] else None
        super().__init__(argparse.Namespace(**options, **_DEFAULTS, model=str(folder / "model"), draft_model=draft))

    def load(self, *arguments: Any, **keywords: Any) -> Any:
        with mock.patch.object(server, "load", self._read), mock.patch("gc.collect"):  # that would take most of a case
            return super().load(*arguments, **keywords)

    def _read(self, path: str, adapter_path: str | None = None, *, return_config: bool = False, **_: Any) -> Any:
        loaded = model_at(path, adapter_path), _tokenizer_at(self._tokenizer)
        return (*loaded, _VISION if self._sees else {}) if return_config else loaded


@functools.lru_cache(maxsize=16)
def model_at(path: str, adapter_path: str | None = None) -> Any:
    model = utils.load_model(Path(path))[0]
    if adapter_path:
        utils.load_adapters(model, adapter_path).eval()
    mx.eval(model)  # a lazy array can be computed only by the thread that made it
    model.embed_inputs = types.MethodType(_embed_inputs, model)
    return model


def _embed_inputs(model: Any, tokens: Any, *, pixel_values: list[Any]) -> Any:
    """In place of an image encoder, which mlx-lm has only for Muse Spark: each patch's pixels are its embedding."""
    rows = model.model.embed_tokens(tokens)
    patches = mx.concatenate([image.transpose(2, 1, 0).reshape(-1, 3 * PATCH**2) for image in pixel_values])
    places = [i for i, token in enumerate(tokens.tolist()) if _NAMES.get(token) == "<|patch|>"]
    rows[mx.array(places)] = patches[: len(places), mx.arange(rows.shape[1]) % patches.shape[1]]
    return rows


@functools.lru_cache(maxsize=4)
def _tokenizer_at(folder: Path) -> Any:
    tokenizer = utils.load_tokenizer(folder)
    tokenizer.eos_token_ids = {2**31 - 1}  # no token ends an answer, but some releases need one
    return tokenizer
