"""GGUF files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.constants import GGMLQuantizationType as Quant
from gguf.constants import GGUFValueType as Value

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._formats import Contents
from kvengine._formats.agreement import check_tensors, read_hparams
from kvengine._formats.tokenizer_files import add_to_gguf
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams, Source
from kvengine._spec.registry import find_architecture
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Role, Weight

_VALUE_TYPES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32, str: Value.STRING}


def read(path: Path) -> Contents:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError("not a GGUF file")
    try:
        reader = gguf.GGUFReader(path)
        name = str(reader.fields["general.architecture"].contents())
        values = {
            key.removeprefix(f"{name}."): _shortest(field.contents())
            for key, field in reader.fields.items()
            if key.startswith(f"{name}.")
        }
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        raise ModelError(f"the GGUF file is truncated or damaged ({error})") from None
    architecture = find_architecture(name)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    shapes = {key: tuple(int(n) for n in tensor.shape[::-1]) for key, tensor in tensors.items()}
    hp = read_hparams(architecture, Source(values, "gguf", shapes))
    check_tensors(architecture, [weight.name for weight in architecture.load_tensors(hp)], tensors)

    def values_of(weight: Weight) -> HostArray:
        tensor = tensors[weight.name]
        try:
            array: HostArray = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        except NotImplementedError:
            raise ModelError(f"{weight.name} is of type {tensor.tensor_type.name}, which cannot be read") from None
        # GGUF writers drop leading axes of length one.
        return (
            array.reshape(weight.shape) if array.squeeze().shape == tuple(n for n in weight.shape if n > 1) else array
        )

    return architecture, hp, values_of


def _shortest(value: Any) -> Any:
    """The number that was meant: 1e-05, where float32 holds 9.99999974e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def write(
    path: Path,
    architecture: Architecture[Any],
    hp: HParams,
    weights: Mapping[str, HostArray],
    dtype: str,
    tokenizer: Tokenizer | None,
) -> None:
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    for key, value in {**hp.write("gguf"), **architecture.implied_keys(hp, "gguf")}.items():
        if isinstance(value, list | tuple):
            writer.add_key_value(f"{architecture.name}.{key}", list(value), Value.ARRAY, _VALUE_TYPES[type(value[0])])
        elif value is not None:
            writer.add_key_value(f"{architecture.name}.{key}", value, _VALUE_TYPES[type(value)])
    add_to_gguf(writer, tokenizer)
    for weight in architecture.load_tensors(hp):
        # As in llama.cpp's own files, only wide matrices are narrowed.
        is_matrix = weight.role in (Role.PROJECTION, Role.EMBEDDING) and weight.shape[-1] % 32 == 0
        kind = Quant[dtype.upper()] if is_matrix and len(weight.shape) > 1 else Quant.F32
        writer.add_tensor(weight.name, gguf.quants.quantize(weights[weight.name], kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
