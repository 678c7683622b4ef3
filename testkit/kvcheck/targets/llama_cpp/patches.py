"""The patches of an image, as llama.cpp takes them."""

import numpy as np

from kvengine import Patch
from kvengine.ext import HostArray


def axes_of(pos: int, patch: Patch) -> list[int]:
    """In the order t, y, x, z."""
    return [pos, pos + patch.row, pos + patch.column, 0]


def input_of(patch: Patch, width: int) -> HostArray:
    """A model may take more than its embedding, to add to later layers (Qwen3-VL's DeepStack). It gets zeros."""
    embedding = np.asarray(patch.embedding, np.float32)
    return np.pad(embedding, (0, width - len(embedding)))
