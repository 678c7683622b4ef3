"""Writing a header as a GGUF file, with weights that make cache faults visible. A weight's role is told by its name."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from kvcheck.models.gguf.header import Header
from kvcheck.models.sizes import require_tiny
from kvcheck.models.tokenizer import favour_ascii, tiny_tokenizer
from kvcheck.models.weights import random_values
from kvengine.ext import OUTPUT_GAIN, HostArray, Role, Shape, Weight, add_to_gguf, gguf_writer

_ALWAYS_F32 = re.compile(r"norm|conv|gate_inp|position_embd|ssm_(a|d|x|dt)\b|_mix_|altup|laurel|\.bias")
"""llama.cpp uses these in ops that take nothing else, or its own quantiser leaves them alone."""
_TYPES: dict[str, tuple[type, str]] = {
    **{f"u{bits}": (int, f"UINT{bits}") for bits in (8, 16, 32, 64)},
    **{f"i{bits}": (int, f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": (float, f"FLOAT{bits}") for bits in (32, 64)},
    "bool": (bool, "BOOL"),
    "str": (str, "STRING"),
}


def write_gguf(path: Path, header: Header, seed: int, dtype: str = "f32") -> None:
    import gguf

    require_tiny(header.arch, sum(map(math.prod, header.tensors.values())))
    tokenizer = tiny_tokenizer(header.metadata["vocab_size"])
    head = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    with gguf_writer(path, header.arch, dtype) as writer:
        for key, value in header.metadata.items():
            name = key if key.startswith("xielu.") else f"{header.arch}.{key}"
            cast, kind = _TYPES[header.types.get(key) or _usual_type(value)]
            if isinstance(value, list):
                writer.add_key_value(name, list(map(cast, value)), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])
            else:
                writer.add_key_value(name, cast(value), gguf.GGUFValueType[kind])
        add_to_gguf(writer, tokenizer)
        for name, shape in header.tensors.items():
            array = _values(name, shape, seed, _embedding_scale(header))
            array = favour_ascii(array) if name == head and tokenizer else array
            narrow = len(shape) > 1 and shape[-1] % 32 == 0 and not _ALWAYS_F32.search(name)
            quant = gguf.GGMLQuantizationType[dtype.upper() if narrow else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(array, quant), raw_dtype=quant)


def _usual_type(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    if type(items[0]) is not int:
        return {bool: "bool", str: "str"}.get(type(items[0]), "f32")
    if min(items) < -(2**31) or max(items) >= 2 ** (31 if items is value else 32):
        return "i64" if min(items) < 0 else "u64"
    return "i32" if items is value or value < 0 else "u32"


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
    if kind.endswith("res_score"):  # a query over layers, whose softmax would magnify rounding if it were sharp
        return drawn(Role.NORM, math.prod(shape) ** -0.5)
    if "lerp" in kind:
        return drawn(Role.NORM, 0.5)
    if "norm" in kind or sum(size > 1 for size in shape) < 2:
        return drawn(Role.NORM)
    return drawn(Role.PROJECTION, OUTPUT_GAIN if kind == "attn_output" else 1.0)
