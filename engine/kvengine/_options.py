"""The options that size a context's memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from kvengine._errors import OptionError, unknown

CACHE_TYPES = ("f32", "f16", "q8_0")


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    LIMITS: ClassVar[Mapping[str, int]] = {"n_ctx": 2**24, "n_seq_max": 1024, "n_ubatch": 2**16, "n_rollback": 2**12}
    CACHE_TYPES: ClassVar[tuple[str, ...]] = CACHE_TYPES

    n_ctx: int = 256
    """Cells in the attention cache, over all sequences."""
    n_seq_max: int = 4
    n_ubatch: int = 32
    """The most tokens that are computed at once. A longer batch is cut up."""
    kv_unified: bool = True
    """One cache whose cells sequences share, rather than `n_ctx // n_seq_max` cells for each."""
    swa_full: bool = False
    """Give window layers a cache of full size, so that any rewind works."""
    cache_type: str = "f32"
    n_rollback: int = 0
    """How many decoded tokens a recurrent state, or a window-size cache, can always be rewound by."""

    def __post_init__(self) -> None:
        for name, high in self.LIMITS.items():
            value, low = getattr(self, name), 0 if name == "n_rollback" else 1
            if type(value) is not int or not low <= value <= high:
                raise OptionError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
        for name in ("kv_unified", "swa_full"):
            if type(getattr(self, name)) is not bool:
                raise OptionError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.cache_type not in self.CACHE_TYPES:
            raise OptionError(unknown("cache_type", self.cache_type, self.CACHE_TYPES))
        if not self.kv_unified and self.n_ctx < self.n_seq_max:
            raise OptionError(f"n_ctx ({self.n_ctx}) cannot be divided among {self.n_seq_max} per-sequence caches")
