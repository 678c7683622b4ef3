"""The tokenizer of a tiny model: one token a byte, and ChatML."""

import functools
import itertools
from collections.abc import Sequence
from importlib import resources

from kvengine.ext import HostArray, Tokenizer, byte_spellings

_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
Message = tuple[str, Sequence[int]]
"""A role, and the tokens of its content."""


@functools.lru_cache(maxsize=8)
def tiny_tokenizer(n_vocab: int, pieces: tuple[str, ...] = (), marks: tuple[str, ...] = ()) -> Tokenizer | None:
    """None if the vocabulary is too small for the bytes and the special tokens.

    Each of the `pieces` of text gets a token, which no prompt is split into. The `marks` are further special tokens.
    """
    spellings = byte_spellings()
    unused = spellings[0xFF]  # llama.cpp insists on a merge. No text has this byte, so each of the others stays a token
    ordinary = [*spellings, unused * 2, *("".join(spellings[byte] for byte in piece.encode()) for piece in pieces)]
    n_spare = n_vocab - len(ordinary) - len(_SPECIAL) - len(marks)
    if n_spare < 0:
        return None
    tokens = (*ordinary, *_SPECIAL, *marks, *(f"<|spare_{i}|>" for i in range(n_spare)))
    first = len(ordinary)
    template = resources.files(__package__).joinpath("chat_template.jinja").read_text(encoding="utf-8")
    special = frozenset(range(first, n_vocab))
    return Tokenizer(
        tokens, (f"{unused} {unused}",), special, bos=first, eos=first + 2, pad=first, chat_template=template
    )


def chat_tokens(messages: Sequence[Message]) -> tuple[int, ...]:
    """What the template makes of them, for a model with no pieces."""
    start, end = (256 + 1 + _SPECIAL.index(mark) for mark in ("<|im_start|>", "<|im_end|>"))
    turns = [(start, *f"{role}\n".encode(), *content, end, ord("\n")) for role, content in messages]
    return (*itertools.chain(*turns), start, *b"assistant\n")


def favour_ascii(head: HostArray) -> HostArray:
    """Keep the other tokens out of the top 40. Random bytes are not UTF-8, and llama-server fails on such a reply."""
    damped = head.copy()
    damped[128:] /= 16
    return damped
