"""Which calls and context parameters a build has, by its header."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcheck.cases.case import ContextOptions
from kvcheck.errors import Unsupported, UsageError
from kvcheck.native.binding import header_code

GGML_TYPES = {"f32": 0, "f16": 1, "q8_0": 8}

_CALLS = {
    "decode": ("llama_decode",),
    "seq_rm": ("llama_memory_seq_rm",),
    "seq_cp": ("llama_memory_seq_cp", "llama_memory_seq_rm"),
    "seq_keep": ("llama_memory_seq_keep",),
    "seq_add": ("llama_memory_seq_add", "llama_memory_can_shift"),
    "seq_div": ("llama_memory_seq_div", "llama_memory_can_shift"),
    "clear": ("llama_memory_clear",),
    "save": ("llama_state_get_data", "llama_state_seq_get_data"),
    "load": ("llama_state_set_data", "llama_state_seq_set_data"),
}
_OTHER_CALLS = (
    "llama_memory_seq_pos_min",
    "llama_memory_seq_pos_max",
    "llama_state_get_size",
    "llama_state_seq_get_size",
)
_RECENT_FIELDS = {"kv_unified": "kv_unified", "swa_full": "swa_full", "n_rollback": "n_rs_seq"}
"""By the option that sets each."""


@dataclass(frozen=True)
class Interface:
    ops: tuple[str, ...]
    fields: frozenset[str]
    """Of `llama_context_params`."""
    unused: tuple[str, ...] = ()
    """The memory and state functions that no operation calls."""

    @classmethod
    def of(cls, header: Path, ffi: Any) -> "Interface":
        calls = set(re.findall(r"\b(llama_\w+)\s*\(", header_code(header)))
        if "llama_get_memory" not in calls:
            raise UsageError(f"{header} is older than the llama_memory interface, which kvcheck drives")
        ops = tuple(op for op, needed in _CALLS.items() if calls.issuperset(needed))
        used = {*_OTHER_CALLS, *(name for needed in _CALLS.values() for name in needed)}
        unused = sorted(name for name in calls - used if name.startswith(("llama_memory_", "llama_state_")))
        return cls(ops, frozenset(name for name, _ in ffi.typeof("struct llama_context_params").fields), tuple(unused))

    def has_option(self, name: str) -> bool:
        return name not in _RECENT_FIELDS or _RECENT_FIELDS[name] in self.fields

    def context_fields(self, options: ContextOptions) -> dict[str, int]:
        """The fields of `llama_context_params` to set."""
        if lacking := [_RECENT_FIELDS[name] for name in options.changed() if not self.has_option(name)]:
            raise Unsupported(f"this build of llama.cpp has no {' or '.join(lacking)}")
        # Without flash attention the values are stored transposed, and cannot be quantised.
        value_type = "f16" if options.cache_type == "q8_0" and not options.flash_attn else options.cache_type
        fields = {
            "n_ctx": options.n_ctx,
            "n_batch": max(options.n_ctx, options.n_ubatch),
            "n_ubatch": options.n_ubatch,
            "n_seq_max": options.n_seq_max,
            "n_rs_seq": options.n_rollback,
            "n_threads": 1,
            "n_threads_batch": 1,
            "kv_unified": options.kv_unified,
            "swa_full": options.swa_full,
            "flash_attn": options.flash_attn,  # a build has this or the next
            "flash_attn_type": int(options.flash_attn),
            "type_k": GGML_TYPES[options.cache_type],
            "type_v": GGML_TYPES[value_type],
        }
        return {name: value for name, value in fields.items() if name in self.fields}
