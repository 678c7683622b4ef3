"""Operations that make every call of a memory once, and that a llama model must get through."""

from kvcheck import (
    AbortedDecode,
    Clear,
    Decode,
    Feed,
    Load,
    Relay,
    Save,
    SeqAdd,
    SeqCp,
    SeqDiv,
    SeqKeep,
    SeqRm,
    UnplacedDecode,
)


def decode(*tokens, seqs=(0,), **options):
    return Decode((Feed(seqs, tokens),), **options)


EVERY_CALL = (
    Decode((Feed((0,), (3, 4, 5), 2), Feed((1,), (6, 7))), "last", interleave=True),
    decode(8, 9, 10, logits="none"),
    decode(-1),
    SeqRm(0, 3, 5),
    SeqAdd(0, -2, 5),
    SeqDiv(0, 1),
    UnplacedDecode((Feed((0,), (11,)),)),
    Save(0, 1),
    Save(None),
    SeqKeep(1),
    Load(None),
    Save(None, file=True),
    Clear(),
    Load(None),
    Clear(data=True),
    Relay(1, {"n_ctx": 512}),
    Relay(1, {"cache_type": "f16"}),
    Load(2, 1, flip=0),
    Load(2, 1, flip=-9),
    Load(2, 1),
    Save(2, file=True),
    Save(2, 1, partial=True, device=True),
    AbortedDecode((Feed((2,), (1, 2, 3)),), after=0),
    Load(2, 1),
    SeqRm(2),
    Load(2),
    SeqCp(2, 3),
    decode(12, seqs=(2, 3)),
)
