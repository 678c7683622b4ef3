"""The patches of images in a batch: checking them, and turning them into inputs of the graph."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from kvengine._backends.base import HostArray
from kvengine._batch import Batch, Patch
from kvengine._errors import InvalidArgument, whole_number

_MOST_PLACES = 2**24


def read_patches(batch: Batch, width: int) -> dict[int, Patch]:
    """By their index in the batch. A `width` of 0 is for a model that takes none."""
    patches = {}
    for index, patch in enumerate(batch.patches or ()):
        if patch is None:
            continue
        if not width:
            raise InvalidArgument("this model takes no images")
        if not isinstance(patch, Patch):
            raise InvalidArgument(f"each of a batch's patches must be a Patch or None, not {type(patch).__name__}")
        try:
            embedding = np.array(patch.embedding, np.float32)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the embedding of token {index} is not an array of numbers: {error}") from None
        if embedding.shape != (width,) or not np.isfinite(embedding).all():
            raise InvalidArgument(f"the embedding of token {index} must be {width} finite numbers")
        row, column = whole_number(patch.row, "row", _MOST_PLACES), whole_number(patch.column, "column", _MOST_PLACES)
        patches[index] = Patch(embedding, row, column)
    return patches


def mark_of(patch: Patch) -> int:
    """In place of a token's id, in the hash of a sequence's history."""
    return hash((zlib.crc32(np.asarray(patch.embedding).data), patch.row, patch.column))


def patch_inputs(patches: Mapping[int, Patch], rows: Sequence[int], width: int) -> dict[str, HostArray]:
    embeddings, is_text = np.zeros((len(rows), width), np.float32), np.ones((len(rows), 1), np.float32)
    for i, row in enumerate(rows):
        if row in patches:
            embeddings[i], is_text[i] = patches[row].embedding, 0
    return {"embeddings": embeddings, "is_text": is_text}
