"""What the harness needs of a model."""

import os
from typing import Protocol

from kvengine.ext import MemorySpec


class AnyModel(Protocol):
    """A `kvengine.Model` is one, and the only kind that the exact oracle judges.

    One that was read from a file has its `path`. Another kind may also have `unfit`, the reason why it cannot be
    judged; `rounding`, the narrowest number format that its activations pass through; `draws`, the settings that are
    worth varying; `options`, the context options without which it cannot be judged; and llama.cpp's `memory_classes`.
    """

    @property
    def arch(self) -> str: ...

    @property
    def n_vocab(self) -> int: ...

    @property
    def memory_spec(self) -> MemorySpec: ...

    def __hash__(self) -> int: ...

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        """A GGUF file if `path` ends in .gguf, else a Hugging Face folder. `ModelError` if it lacks that format."""


def is_trained(model: AnyModel) -> bool:
    """Whether its weights may be trained ones, as those of any file may."""
    return getattr(model, "path", None) is not None
