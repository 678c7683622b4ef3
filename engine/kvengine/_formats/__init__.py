"""Reading and writing GGUF files and Hugging Face folders."""

import importlib
from pathlib import Path
from typing import Any

from kvengine._errors import ModelError
from kvengine._formats.atomic import staged
from kvengine._formats.contents import Contents
from kvengine._formats.gguf_writer import require_dtype
from kvengine._spec.tokenizer import Tokenizer


def _format(*, gguf: bool) -> Any:
    """Imported on demand: the `gguf` package alone takes longer to import than a tiny model takes to build."""
    return importlib.import_module(f"{__name__}.{'gguf_file' if gguf else 'hf_folder'}")


def read(path: Path) -> Contents:
    if not path.exists():
        raise ModelError("no such file or folder")
    if not (path.is_file() or path.is_dir()):
        raise ModelError("neither a file nor a folder")
    try:
        contents: Contents = _format(gguf=not path.is_dir()).read(path)
    except OSError as error:
        raise ModelError(f"cannot be read: {error}") from None
    return contents


def write(path: Path, contents: Contents, dtype: str, tokenizer: Tokenizer | None) -> None:
    require_dtype(dtype)
    gguf = path.suffix.lower() == ".gguf"
    if path.exists() and path.is_dir() == gguf:
        raise ModelError(f"{path} is a {'folder' if gguf else 'file; name a GGUF file *.gguf, or give a folder'}")
    try:
        with staged(path) as draft:
            _format(gguf=gguf).write(draft, contents, dtype, tokenizer)
    except OSError as error:
        raise ModelError(f"{path} cannot be written: {error.strerror or error}") from None
