"""Repairs of two catalogued faults. Each backend has one, and it hides whatever else the window's cache gets wrong."""

import importlib.metadata
import inspect
from typing import Any

_FAULTY = ("0.5.23", "1.0.1")


def mend_windows(but: str) -> None:
    """All but the one that is named. A release in which they have not been seen is left as it is."""
    from sglang.srt.layers.attention import triton_backend
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Plain

    if importlib.metadata.version("sglang") not in _FAULTY:
        return
    if but != "slots":
        Plain._run_sdpa_forward_extend = _in_the_windows_pool(Plain._run_sdpa_forward_extend)
        Plain._run_sdpa_forward_decode = _in_the_windows_pool(Plain._run_sdpa_forward_decode)
    if but != "oldest_key":
        triton_backend.TritonAttnBackend.init_forward_metadata = _with_the_oldest_key(triton_backend)


def _in_the_windows_pool(attend: Any) -> Any:
    def mended(self: Any, query: Any, out: Any, keys: Any, values: Any, slots: Any, *more: Any, **named: Any) -> Any:
        if self.use_sliding_window_kv_pool and named["sliding_window_size"] is not None:
            slots = self.token_to_kv_pool.full_to_swa_index_mapping[slots]
        return attend(self, query, out, keys, values, slots, *more, **named)

    return mended


def _with_the_oldest_key(backend: Any) -> Any:
    prepare, fill = backend.TritonAttnBackend.init_forward_metadata, backend.update_sliding_window_buffer

    def fill_one_more(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(fill).bind(*arguments, **keywords)
        call.arguments["sliding_window_size"] += 1
        return fill(*call.args, **call.kwargs)

    def mended(self: Any, batch: Any) -> None:
        backend.update_sliding_window_buffer = fill_one_more if batch.forward_mode.is_decode() else fill
        prepare(self, batch)

    return mended
