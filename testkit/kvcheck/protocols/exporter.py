"""Models in an engine's own format. Its makers' tool is slow to write one, so they are kept in the user's cache."""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvcheck.errors import Unsupported, UsageError, described, summary
from kvcheck.models.protocol import AnyModel
from kvcheck.models.user_cache import cache_folder
from kvcheck.protocols.client import PATIENCE
from kvengine import ModelError
from kvengine.ext import staged

MOST_EXPORTS = 256
"""A long run draws ever new models. Those that were used longest ago make room."""


@dataclass(frozen=True, eq=False)
class Exporter:
    convert: Callable[..., None]
    """Given a Hugging Face folder, an empty one to fill, and the `options` as keywords."""
    tools: tuple[str, ...]
    """The packages whose versions an export depends on, the exporter's own first."""
    options: Mapping[str, Any] = field(default_factory=dict)

    def folder(self, model: AnyModel) -> Path:
        """The model's export in the cache, to be read at once. `Unsupported` if the tool does not take the model."""
        return self._folder(model, PATIENCE.get())

    def save(self, model: AnyModel, path: Path) -> None:
        """A copy of that, however long it takes. It is written whole or not at all."""
        if path.exists() and not path.is_dir():
            raise ModelError(f"{path} is a file, where a folder is needed")
        export = self._folder(model, None)
        with staged(path) as draft:
            shutil.copytree(export, draft)

    def _folder(self, model: AnyModel, patience: float | None) -> Path:
        with tempfile.TemporaryDirectory() as temporary:
            source = _as_folder(model, Path(temporary, model.arch))
            export = cache_folder("exports") / self._key(source)
            if not export.is_dir():
                self._add(source, export, patience)
        os.utime(export)
        return export

    def _add(self, source: Path, export: Path, patience: float | None) -> None:
        export.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=export.parent, prefix=".partial-", ignore_cleanup_errors=True) as scratch:
            (draft := Path(scratch, "export")).mkdir()
            self._convert(source, draft, patience)
            try:
                draft.rename(export)
            except OSError:
                if not export.is_dir():  # or else another worker was quicker
                    raise
        _make_room(export.parent)

    def _convert(self, source: Path, draft: Path, patience: float | None) -> None:
        """In a thread, so that a slow export is given up before it passes for a hang of the engine."""
        tool, thread = self.tools[0], ThreadPoolExecutor(1)
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            work = thread.submit(self.convert, source, draft, **self.options)
            thread.shutdown(wait=False)
            try:
                error = work.exception(patience)
            except TimeoutError:
                raise UsageError(f"{tool} needs over {patience:g} s to export, which --timeout can raise") from None
        if isinstance(error, ImportError | MemoryError | OSError):  # none of them is the model's fault
            raise UsageError(f"{tool} cannot export here: {summary(error)}")
        if isinstance(error, Exception):
            reason = summary(error) if str(error) else described(error)[0]  # a bare assertion has only its line
            raise Unsupported(f"{tool} does not export this model: {reason.replace(str(source), source.name)}")
        work.result()

    def _key(self, source: Path) -> str:
        key = hashlib.sha256(repr((self._versions, dict(self.options))).encode())
        for path in sorted(filter(Path.is_file, source.iterdir())):
            with path.open("rb") as file:
                key.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return key.hexdigest()[:32]

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        try:
            return {tool: importlib.metadata.version(tool) for tool in self.tools}
        except importlib.metadata.PackageNotFoundError as error:
            raise UsageError(f"{error.name} is not installed, and is needed to export a model") from None


def _as_folder(model: AnyModel, place: Path) -> Path:
    """Its own, which has its tokenizer, or else one that is written at this place."""
    if (own := getattr(model, "path", None)) and Path(own).is_dir():
        return Path(own)
    try:
        model.save(place)
    except ModelError as error:
        raise Unsupported(str(error)) from None
    return place


def _make_room(cache: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another worker is at it
        for export in sorted(cache.iterdir(), key=lambda path: path.stat().st_mtime)[:-MOST_EXPORTS]:
            shutil.rmtree(export.rename(export.with_name(f".partial-{export.name}")))  # so that none is found half gone
