"""A model of which only its name on a server is known."""

import os
from dataclasses import dataclass, field

from kvengine import ModelError
from kvengine.ext import MemorySpec

SERVED = "served"
"""Its architecture, and the setting that holds its name."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    arch: str = SERVED
    n_vocab: int = 2**31
    memory_spec: MemorySpec = field(default_factory=MemorySpec)

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        raise ModelError(f"there is no file {self.name}; only --target openai takes a model by its name")
