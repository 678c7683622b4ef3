"""llama-server on a fixture, for the pytest plugin."""

import os
from collections.abc import Sequence
from pathlib import Path

from kvcheck.errors import UsageError
from kvcheck.ext import Launched
from kvcheck.fixtures.vision import mmproj_of
from kvcheck.models.gguf.header import read_gguf_header
from kvcheck.native.build import find_build
from kvcheck.protocols.client import Died

_RANK = 4
"""GGUF's pooling type."""


def start_llama_server(model: Path, flags: Sequence[str], lib: str | None) -> Launched:
    """It is ready for requests, with the flags that this kind of model needs."""
    build, header = find_build(lib), read_gguf_header(model)
    if (program := build.program("llama-server")) is None:
        raise UsageError(f"{build.library} has no llama-server beside it")
    needed = ["--jinja"]
    if "pooling_type" in header.metadata:
        needed = ["--reranking" if header.metadata["pooling_type"] == _RANK else "--embeddings"]
    if mmproj_of(model).exists():
        needed += ["--mmproj", str(mmproj_of(model))]
    own = ["--host", "127.0.0.1", "--port", "0", "--offline", "--threads", "1"]
    try:
        return Launched(
            [str(program), "--model", str(model), *needed, *own, *flags],
            environment={name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")},
            listening=r"listening on (http://\S+)\s",
        )
    except Died as death:
        raise UsageError("\n".join((f"{death.how}. Its log ends:", *death.log.splitlines()[-12:]))) from None
