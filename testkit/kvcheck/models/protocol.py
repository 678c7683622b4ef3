"""What the harness needs of a model."""

import os
from typing import Protocol

from kvengine.ext import MemorySpec


class AnyModel(Protocol):
    """A `kvengine.Model` is one, and the only kind that the exact oracle judges.

    One that was read from a file has its `path`. Another kind may also have these:

    unfit              The reason why it cannot be judged.
    rounding           The narrowest number format that its activations pass through.
    draws              The settings that are worth varying.
    options, pins      The context options, and the settings, without which it cannot be judged.
    thresholds         More of what `thresholds_of` gives.
    sees_past_window   Whether even one layer may.
    n_ctx_train        The context length that its file states.
    memory_classes     Those that llama.cpp gives it.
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


def thresholds_of(model: AnyModel) -> dict[str, int]:
    """The mechanisms of its memory that act only on a sequence of more than so many tokens."""
    spec = model.memory_spec
    thresholds = {f"the window of {window.size}": window.size for window in spec.windows}
    thresholds |= {f"the choice of {indexer.top_k} keys": indexer.top_k for indexer in spec.indexers}
    return thresholds | getattr(model, "thresholds", {})
