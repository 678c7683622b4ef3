"""Reading a text file however it was saved."""

import codecs
import os
from pathlib import Path

from kvcheck.errors import CaseError

MOST_BYTES = 16 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    """From UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise CaseError(f"{path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise CaseError(f"{path}: the file may have {MOST_BYTES:,} bytes at most")
    unmarked = "utf-16-be" if content[:1] == b"\0" else "utf-16-le" if content[1:2] == b"\0" else "utf-8-sig"
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), unmarked)
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CaseError(f"{path}: line {line}: not valid {encoding.removesuffix('-sig')}; save it as UTF-8") from None
