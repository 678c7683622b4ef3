"""Writing a long-tail model whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from kvengine import ModelError
from kvengine.ext import staged


def format_of(path: Path) -> str:
    """The format that a model is written in at this path."""
    return "gguf" if path.suffix.lower() == ".gguf" else "hf"


@contextlib.contextmanager
def draft_of(path: Path, arch: str, model_format: str) -> Iterator[Path]:
    if format_of(path) != model_format:
        form = "a GGUF file; name it *.gguf" if model_format == "gguf" else "a Hugging Face folder, not as GGUF"
        raise ModelError(f"this {arch} can be written only as {form}")
    if path.exists() and path.is_dir() == (model_format == "gguf"):
        raise ModelError(f"{path} is a {'folder' if path.is_dir() else 'file, where a folder is needed'}")
    try:
        with staged(path) as draft:
            yield draft
    except OSError as error:
        raise ModelError(f"{path} cannot be written: {error.strerror or error}") from None


def copy_model(source: Path, path: Path, arch: str, dtype: str) -> None:
    """A real model keeps its own number format. Its files are linked, since they may be huge."""
    if dtype != "f32":
        raise ModelError(f"{source} cannot be converted to {dtype}")
    if path.resolve() == source.resolve():
        raise ModelError(f"{source} cannot be written over itself")
    with draft_of(path, arch, "hf" if source.is_dir() else "gguf") as draft:
        if source.is_dir():
            draft.mkdir()
            for file in source.iterdir():
                if file.is_file() and file.suffix in (".json", ".safetensors", ".jinja", ".model", ".txt"):
                    _link(file, draft / file.name)
        else:
            _link(source, draft)


def _link(source: Path, path: Path) -> None:
    try:
        path.symlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, path)
