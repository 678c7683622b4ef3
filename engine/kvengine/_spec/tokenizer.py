"""A tokenizer to store beside a model's weights. The engine itself takes token ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tokenizer:
    """BPE of bytes, in GPT-2's spelling; or SentencePiece's BPE, with a token such as `<0x0A>` for each byte."""

    tokens: tuple[str, ...]
    merges: tuple[str, ...]
    special: frozenset[int]
    bos: int | None
    eos: int | None
    pad: int | None
    chat_template: str
    splitting: str = "gpt-2"
    """llama.cpp's name for how a text is split before the merges, or "sentencepiece", which does not split it."""
    adds_bos: bool = False
    adds_space: bool = False
    """Whether SentencePiece puts a space before the text."""
    unknown: int | None = None


def byte_spellings() -> list[str]:
    """A visible Latin-1 byte is spelled as itself, and the others, in order, from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
