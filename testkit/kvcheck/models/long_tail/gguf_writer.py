"""Writing a header as a GGUF file, with weights that make cache faults visible. A weight's role is told by its name."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from kvcheck.models.long_tail.gguf_header import Header
from kvcheck.models.long_tail.sizes import require_tiny
from kvcheck.models.tokenizer import favour_ascii, tiny_tokenizer
from kvcheck.models.weights import random_values
from kvengine import ModelError
from kvengine.ext import OUTPUT_GAIN, HostArray, Role, Shape, Weight, add_to_gguf, unknown

_DTYPES = ("f32", "f16", "bf16", "q8_0")
_ALWAYS_F32 = re.compile(r"norm|conv|gate_inp|position_embd|ssm_(a|d|x|dt)\b|_mix_|altup|laurel|\.bias")
"""llama.cpp uses these in ops that take nothing else, or its own quantiser leaves them alone."""


def write_gguf(path: Path, header: Header, seed: int, dtype: str = "f32") -> None:
    import gguf

    if dtype not in _DTYPES:
        raise ModelError(unknown("dtype", dtype, _DTYPES))
    require_tiny(header.arch, sum(map(math.prod, header.tensors.values())))
    writer = gguf.GGUFWriter(path, header.arch)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    for key, value in header.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key if key.startswith("xielu.") else f"{header.arch}.{key}", value, kind)
    tokenizer = tiny_tokenizer(header.metadata["vocab_size"])
    add_to_gguf(writer, tokenizer)
    head = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    for name, shape in header.tensors.items():
        array = _values(name, shape, seed, _embedding_scale(header))
        array = favour_ascii(array) if name == head and tokenizer else array
        narrow = len(shape) > 1 and shape[-1] % 32 == 0 and not _ALWAYS_F32.search(name)
        quant: Any = gguf.GGMLQuantizationType[dtype.upper() if narrow else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(array, quant), raw_dtype=quant)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _embedding_scale(header: Header) -> float:
    """What the model multiplies its embeddings by. Left in, it would drown out the layers."""
    implied = math.sqrt(header.metadata["embedding_length"]) if header.arch.startswith("gemma") else 1
    return float(header.metadata.get("embedding_scale") or implied)


@functools.lru_cache(maxsize=512)
def _values(name: str, shape: Shape, seed: int, embedding_scale: float) -> HostArray:
    def drawn(role: Role, gain: float = 1.0) -> HostArray:
        return random_values(Weight(name, shape, role, gain=gain), seed)

    kind = re.sub(r"^blk\.\d+\.|\.weight$", "", name)
    if kind.endswith("_embd"):
        return drawn(Role.EMBEDDING, 1 / embedding_scale)
    if kind == "ssm_a":
        return drawn(Role.DECAY)
    if kind in ("time_mix_decay", "time_mix_w0"):  # about the logarithm of a rate
        return drawn(Role.NORM, -3.0)
    if name.endswith(".bias"):
        return drawn(Role.BIAS)
    if "lerp" in kind:
        return drawn(Role.NORM, 0.5)
    if "norm" in kind or sum(size > 1 for size in shape) < 2:
        return drawn(Role.NORM)
    return drawn(Role.PROJECTION, OUTPUT_GAIN if kind == "attn_output" else 1.0)
