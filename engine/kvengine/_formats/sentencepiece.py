"""A tokenizer with a token for each byte, as a SentencePiece model.

llama.cpp's converter takes byte-level BPE only from models that it knows by a hash, and SentencePiece from any.
"""

from kvengine._formats.pieces import BYTE, CONTROL, NORMAL, UNKNOWN
from kvengine._spec.tokenizer import Tokenizer, byte_spellings

_BPE_WITH_BYTES = b"\x12\x05\x18\x02\x98\x02\x01"
"""The field `trainer_spec`, with `model_type` and `byte_fallback`."""
_NO_PREFIX = b"\x1a\x04\x18\x00\x20\x00"
"""The field `normalizer_spec`, without `add_dummy_prefix` and `remove_extra_whitespaces`."""


def sentencepiece_model(tokenizer: Tokenizer) -> bytes | None:
    """With the same id for each byte. None for a vocabulary with real merges, or with no token to spare."""
    spellings, tokens = byte_spellings(), tokenizer.tokens
    if list(tokens[:256]) != spellings or len(tokenizer.merges) > 1 or not tokens[-1].startswith("<|spare"):
        return None
    pieces = [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    pieces.append(pieces[ord(" ")])  # in the place of the merge's token, since a space has a sign of its own
    pieces[ord(" ")] = ("\u2581", NORMAL)
    for id in range(len(pieces), len(tokens) - 1):
        if id in tokenizer.special:
            pieces.append((tokens[id], CONTROL))
        else:
            pieces.append((bytes(map(spellings.index, tokens[id])).decode().replace(" ", "\u2581"), NORMAL))
    pieces.append(("<unk>", UNKNOWN))
    entries = (_first_field(_first_field(text.encode()) + bytes((0x18, kind))) for text, kind in pieces)
    return b"".join(entries) + _BPE_WITH_BYTES + _NO_PREFIX


def _first_field(content: bytes) -> bytes:
    """In Protocol Buffers, with its length in groups of seven bits."""
    length, groups = len(content), []
    while length > 127:
        groups.append(128 + length % 128)
        length //= 128
    return bytes((0x0A, *groups, length)) + content
