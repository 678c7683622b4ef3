"""Writing a header as a GGUF file, with weights that make cache faults visible. A weight's role is told by its name."""

import functools
import math
import re
from pathlib import Path

from kvcheck.models.gguf.header import Header
from kvcheck.models.sizes import require_tiny
from kvcheck.models.tokenizer import favour_ascii, tiny_tokenizer
from kvcheck.models.weights import random_values
from kvengine.ext import OUTPUT_GAIN, HostArray, Role, Shape, Weight, add_to_gguf, gguf_writer

_ALWAYS_F32 = re.compile(r"norm|conv|gate_inp|position_embd|ssm_(a|d|x|dt)\b|_mix_|altup|laurel|\.bias")
"""llama.cpp uses these in ops that take nothing else, or its own quantiser leaves them alone."""


def write_gguf(path: Path, header: Header, seed: int, dtype: str = "f32") -> None:
    import gguf

    require_tiny(header.arch, sum(map(math.prod, header.tensors.values())))
    tokenizer = tiny_tokenizer(header.metadata["vocab_size"])
    head = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    with gguf_writer(path, header.arch, dtype) as writer:
        for key, value in header.metadata.items():
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key if key.startswith("xielu.") else f"{header.arch}.{key}", value, kind)
        add_to_gguf(writer, tokenizer)
        for name, shape in header.tensors.items():
            array = _values(name, shape, seed, _embedding_scale(header))
            array = favour_ascii(array) if name == head and tokenizer else array
            narrow = len(shape) > 1 and shape[-1] % 32 == 0 and not _ALWAYS_F32.search(name)
            quant = gguf.GGMLQuantizationType[dtype.upper() if narrow else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(array, quant), raw_dtype=quant)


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
