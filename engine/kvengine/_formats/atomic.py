"""Writing a file or a folder whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which is moved to `path` on success. Other files in a folder at `path` stay.

    A pipe or a device, such as /dev/stdout, is written to instead.
    """
    is_descriptor = path.absolute().as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    if is_descriptor or (path.exists() and not path.is_file() and not path.is_dir()):
        with tempfile.TemporaryDirectory() as scratch:
            yield (draft := Path(scratch, "draft"))
            with draft.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path if path.is_dir() else path.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=".partial-") as scratch:
        draft = Path(scratch, "draft")
        yield draft
        if path.is_dir():
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.replace(path)
