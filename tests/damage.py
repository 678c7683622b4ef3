"""Ways to damage a model's files, and to see what comes of it."""

import contextlib
import struct
import tracemalloc

import gguf

from kvengine import ModelError

ODD_NUMBERS = [0, 1, 3, 9, 1000, 2**24, 2**31, 2**32 - 1]
ODD_VALUES = [None, True, -1, 0, 1, 3, 1000, 2**24, 10**30, 0.5, 1e300, float("nan")]
ODD_VALUES += ["", "x", [], [1], [[]], ["x"], {}, {"a": 1}]


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def is_refused(use, *arguments):
    """Any other exception fails the test."""
    try:
        use(*arguments)
    except ModelError:
        return True
    return False


def mutated(data, dice, end):
    at = dice.randrange(end)
    patch = dice.choice((dice.randbytes(1), dice.randbytes(8), struct.pack("<I", dice.choice(ODD_NUMBERS))))
    return data[:at] + patch + data[at + len(patch) * dice.choice((0, 1, 1, 1)) :]


def odd_gguf_keys(path, arch, dice):
    """Puts an odd number in each of the architecture's keys in turn, and yields while it is there."""
    for key, field in gguf.GGUFReader(path, "r+").fields.items():
        if key.startswith(f"{arch}."):
            stored = field.parts[-1]
            original = stored[0]
            stored[0] = dice.choice(ODD_NUMBERS) % (256 if stored.itemsize == 1 else 2**32)
            yield
            stored[0] = original
