"""Starting and finishing a GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvengine._errors import ModelError, unknown

DTYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise ModelError(unknown("dtype", dtype, DTYPES))


@contextmanager
def gguf_writer(path: Path, arch: str, dtype: str) -> Iterator[Any]:
    """A `gguf.GGUFWriter` to add keys and tensors to. The file is written when the block ends."""
    import gguf  # slower to import than a tiny model is to build

    require_dtype(dtype)
    writer = gguf.GGUFWriter(path, arch)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    if dtype.startswith("q"):
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
