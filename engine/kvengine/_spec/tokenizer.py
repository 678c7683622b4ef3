"""A tokenizer to store beside a model's weights. The engine itself takes token ids."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tokenizer:
    """Byte-level BPE, in GPT-2's spelling of bytes."""

    tokens: tuple[str, ...]
    merges: tuple[str, ...]
    n_ordinary: int
    """The tokens from this id on are special."""
    bos: int
    eos: int
    pad: int
    chat_template: str
