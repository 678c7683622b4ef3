"""Reading a text file however it was saved."""

import io
import json
import os
from pathlib import Path

from kvcheck.errors import CaseError
from kvengine.ext import staged

MOST_BYTES = 16 * 2**20


def read_text(path: str | os.PathLike[str]) -> str:
    """From UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise CaseError(f"{path}: the file may have {MOST_BYTES:,} bytes at most")
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise CaseError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CaseError(f"{path}: line {line}: not valid {error.encoding}; save it as UTF-8") from None


def write_text(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
