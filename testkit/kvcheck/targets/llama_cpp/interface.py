"""Which calls and context parameters a build has, by its header."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcheck import ContextOptions, Extra, Unsupported, UsageError
from kvcheck.ext.llama_cpp import header_code
from kvcheck.targets.llama_cpp.cache_types import GGML_TYPES, flashes, types_of

_FLAGGED = ("llama_state_seq_get_size_ext", "llama_state_seq_get_data_ext", "llama_state_seq_set_data_ext")
_CALLS: dict[str, tuple[str, ...]] = {
    "decode": ("llama_memory_seq_pos_min", "llama_memory_seq_pos_max", "llama_get_memory"),
    "seq_rm": ("llama_memory_seq_rm",),
    "seq_cp": ("llama_memory_seq_cp", "llama_memory_seq_rm"),
    "seq_keep": ("llama_memory_seq_keep",),
    "seq_add": ("llama_memory_seq_add", "llama_memory_can_shift"),
    "seq_div": ("llama_memory_seq_div", "llama_memory_can_shift"),
    "clear": ("llama_memory_clear",),
    "save": ("llama_state_get_size", "llama_state_get_data", "llama_state_seq_get_size", "llama_state_seq_get_data"),
    "load": ("llama_state_set_data", "llama_state_seq_set_data"),
    Extra.PARTIAL: (*_FLAGGED, "LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY"),
    Extra.ON_DEVICE: (*_FLAGGED, "LLAMA_STATE_SEQ_FLAGS_ON_DEVICE"),
    Extra.FILE: tuple(f"llama_state{seq}_{verb}_file" for seq in ("", "_seq") for verb in ("save", "load")),
    Extra.RELAY: (),
    Extra.CORRUPTION: (),
    Extra.WIPE: (),
    Extra.ABORT: ("llama_set_abort_callback",),
    Extra.UNPLACED: ("llama_decode",),
}
"""What the header must have, for each operation and each extra."""
_EXCUSED = {
    r"llama_(get_state_size|(copy|set)_state_data|(load|save)_session_file)": "an old name of a llama_state call",
    r"llama_memory_breakdown_print": "it only logs",
    r"llama_(batch_ext_set_embd|set_ctx)_state\w*": "a hidden state for a draft model, which is an input and no memory",
}
_RECENT_FIELDS = {"kv_unified": "kv_unified", "swa_full": "swa_full", "n_rollback": "n_rs_seq"}
"""By the option that sets each."""


@dataclass(frozen=True)
class Interface:
    ops: tuple[str, ...]
    extras: tuple[Extra, ...]
    fields: frozenset[str]
    """Of `llama_context_params`."""
    has_process: bool
    """Whether it has `llama_process`, which replaces `llama_decode`."""
    takes_images: bool
    cache_types: tuple[str, ...]
    memory_calls: frozenset[str]
    """Its functions for memory and state, but those that are excused."""

    @classmethod
    def of(cls, header: Path, ffi: Any) -> "Interface":
        code = header_code(header)
        calls = set(re.findall(r"\b(llama_\w+)\s*\(", code))
        if "llama_get_memory" not in calls:
            raise UsageError(f"{header} is older than the llama_memory interface; use build 6191 or later")
        names = calls.union(re.findall(r"#define\s+(\w+)", code))
        usable = [name for name, needed in _CALLS.items() if names.issuperset(needed)]
        memory_calls = {name for name in calls if re.search("_(memory|state|session)(_|$)|llama_kv_", name)}
        return cls(
            ops=tuple(name for name in usable if not isinstance(name, Extra)),
            extras=tuple(name for name in usable if isinstance(name, Extra)),
            fields=frozenset(name for name, _ in ffi.typeof("struct llama_context_params").fields),
            has_process="llama_process" in calls,
            takes_images="llama_model_n_embd_inp" in calls,
            cache_types=tuple(name for name in GGML_TYPES if name != "f8_e4m3" or "F8_E4M3" in code),
            memory_calls=frozenset(name for name in memory_calls if not re.fullmatch("|".join(_EXCUSED), name)),
        )

    @property
    def unused(self) -> list[str]:
        """The memory calls that no operation makes."""
        return sorted(self.memory_calls.difference(*(_CALLS[name] for name in (*self.ops, *self.extras))))

    def has_option(self, name: str) -> bool:
        return name not in _RECENT_FIELDS or _RECENT_FIELDS[name] in self.fields

    def context_fields(self, options: ContextOptions) -> dict[str, int]:
        """The fields of `llama_context_params` to set."""
        if lacking := [_RECENT_FIELDS[name] for name in options.changed() if not self.has_option(name)]:
            raise Unsupported(f"this build of llama.cpp has no {' or '.join(lacking)}")
        (key_type, value_type), flash_attn = types_of(vars(options)), flashes(vars(options))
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
            "flash_attn": flash_attn,  # a build has this or the next
            "flash_attn_type": int(flash_attn),
            "type_k": GGML_TYPES[key_type],
            "type_v": GGML_TYPES[value_type],
            **({} if options.kv_offload else {"offload_kqv": False}),
        }
        return {name: value for name, value in fields.items() if name in self.fields}
