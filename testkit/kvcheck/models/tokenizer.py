"""The tokenizer of a tiny model: one token a byte, and ChatML."""

import functools

from kvengine.ext import HostArray, Tokenizer

_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHAT_TEMPLATE = (
    "{% if messages[0].content == 'verbatim' %}{{ messages[1].content }}{% else %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    "{% endif %}"
)
"""After the system message "verbatim" it adds nothing, so that a chat endpoint can be given any tokens."""


@functools.lru_cache(maxsize=8)
def tiny_tokenizer(n_vocab: int) -> Tokenizer | None:
    """None if the vocabulary is too small for the bytes and the special tokens."""
    spellings = _byte_spellings()
    unused = spellings[0xFF]  # llama.cpp insists on a merge. No text has this byte, so each of the others stays a token
    ordinary = [*spellings, unused * 2]
    n_spare = n_vocab - len(ordinary) - len(_SPECIAL)
    if n_spare < 0:
        return None
    tokens = (*ordinary, *_SPECIAL, *(f"<|spare_{i}|>" for i in range(n_spare)))
    first = len(ordinary)
    return Tokenizer(
        tokens, (f"{unused} {unused}",), first, bos=first, eos=first + 2, pad=first, chat_template=_CHAT_TEMPLATE
    )


def favour_ascii(head: HostArray) -> HostArray:
    """Keep the other tokens out of the top 40. Random bytes are not UTF-8, and llama-server fails on such a reply."""
    damped = head.copy()
    damped[128:] /= 16
    return damped


def _byte_spellings() -> list[str]:
    """A visible Latin-1 byte is spelled as itself, and the others, in order, from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
