"""A tiny model's tokens as the text that llama-server needs for images and for chats."""

import base64
import re
from collections.abc import Sequence
from typing import Any

from kvcheck import Query
from kvcheck.ext import between_images, pixels_of

_MARKS = {258: "<|im_start|>", 259: "<|im_end|>"}
_PIXELS = 16
"""The side of the square that an image encoder makes a token of."""
_TURN = r"<\|im_start\|>(system|user|assistant)\n((?:(?!<\|).)*)<\|im_end\|>\n"


def _text_of(tokens: Sequence[int]) -> str:
    """A token that no text can hold, such as NUL, is sent as one of those that are spare."""
    return "".join(chr(id) if 0 < id < 128 else _MARKS.get(id, f"<|spare_{id % 24}|>") for id in tokens)


def messages_of(prompt: Sequence[int]) -> list[dict[str, str]]:
    """Nothing, unless the template would make just this prompt of them."""
    text = _text_of(prompt)
    if not re.fullmatch(rf"({_TURN})+<\|im_start\|>assistant\n", text, re.S):
        return []
    messages = [{"role": role, "content": content} for role, content in re.findall(_TURN, text, re.S)]
    return messages if messages[-1]["role"] == "user" else []  # the server would go on with an assistant's turn


def with_images(query: Query, marker: str) -> dict[str, Any]:
    """Two of an image's tokens are the marks round it."""
    files = [base64.b64encode(_file_of(picture, length - 2)).decode() for _, length, picture in query.images]
    return {"prompt_string": marker.join(map(_text_of, between_images(query))), "multimodal_data": files}


def _file_of(picture: int, n_tokens: int) -> bytes:
    """A portable pixmap, two tokens high where that goes."""
    height = 2 * _PIXELS if n_tokens % 2 == 0 and n_tokens > 2 else _PIXELS
    width = n_tokens * _PIXELS**2 // height
    return f"P6 {width} {height} 255\n".encode() + pixels_of(picture, width, height)
