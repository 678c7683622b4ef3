"""The bytes of a saved state: a header, a SHA-256 checksum, and named arrays in the safetensors format."""

import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import safetensors.numpy

from kvengine._backends.base import Array, HostArray
from kvengine._errors import BadState
from kvengine._likeness import Likeness

FORMAT = 1
_MAGIC = b"KVSTATE\0"
_HEADER = struct.Struct("<8sIQ32s8s")  # magic, format, length of the arrays, the model's fingerprint, cache type
_START = _HEADER.size + hashlib.sha256().digest_size


@dataclass(frozen=True, eq=False, repr=False)
class DeviceState:
    """A snapshot whose keys and states stay on their backends. Only the context that saved it can load it."""

    _arrays: Mapping[str, Array]
    _owner: object


class _Origin(Protocol):
    @property
    def fingerprint(self) -> bytes: ...
    @property
    def _likeness(self) -> Likeness: ...


def pack(arrays: Mapping[str, HostArray], model: _Origin, cache_type: str) -> bytes:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    body = safetensors.numpy.save(contiguous, metadata={"likeness": str(model._likeness)})
    header = _HEADER.pack(_MAGIC, FORMAT, len(body), model.fingerprint, cache_type.encode())
    return header + hashlib.sha256(header + body).digest() + body


def unpack(blob: bytes, model: _Origin, cache_type: str) -> dict[str, HostArray]:
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise BadState(f"a saved state is bytes, not {type(blob).__name__}")
    blob = bytes(blob)
    if not _MAGIC.startswith(blob[: len(_MAGIC)]):
        raise BadState("this is not a state that kvengine saved")
    if len(blob) < _START:
        raise BadState(f"the saved state is truncated: it has only {len(blob)} bytes")
    _, version, length, saved_by, saved_type = _HEADER.unpack_from(blob)
    if version != FORMAT:
        raise BadState(f"the saved state has format {version}; this version of kvengine reads format {FORMAT}")
    if len(blob) < _START + length:
        raise BadState(f"the saved state is truncated: it has {len(blob):,} of {_START + length:,} bytes")
    if hashlib.sha256(blob[: _HEADER.size] + blob[_START:]).digest() != blob[_HEADER.size : _START]:
        raise BadState("the saved state is damaged: its checksum does not match")
    try:
        arrays = safetensors.numpy.load(blob[_START:])
    except safetensors.SafetensorError as error:
        raise BadState(f"the saved state is damaged: {error}") from None
    if saved_by != model.fingerprint and not model._likeness.matches(_metadata(blob[_START:]).get("likeness", "")):
        raise BadState("the state was saved from another model")
    if (found := saved_type.rstrip(b"\0").decode(errors="replace")) != cache_type:
        raise BadState(f"the state was saved from an {found} cache, and this context's is {cache_type}")
    return arrays


def _metadata(body: bytes) -> dict[str, str]:
    """safetensors reads it from files only. It is in the JSON header, which follows the header's length."""
    return json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")]).get("__metadata__") or {}
