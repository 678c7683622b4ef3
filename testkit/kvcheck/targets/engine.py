"""kvengine as a target, through its usage API."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcheck import (
    AnyModel,
    Arithmetic,
    Capabilities,
    ContextOptions,
    Extra,
    History,
    Reason,
    Rule,
    Ruling,
    SeqRm,
    Unsupported,
)
from kvcheck.ext import Operation, edited
from kvengine import BackendError, Batch, Context, DeviceState, MemoryOptions, Model
from kvengine.ext import HostArray, get_backend

LIMITS = {"n_ctx": 2**24, "n_seq_max": 1024, "n_ubatch": 2**16, "n_rollback": 2**12, "position": 2**31 - 2}


def _rewinds_within_rollback(history: History, op: Operation, ruling: Ruling) -> bool:
    """Shifts and images are left out: they can crowd more tokens into a window than its cache is sized for."""
    if not isinstance(op, SeqRm) or ruling.reason is not Reason.BACK_IN_VIEW or history.model.memory_spec.patch_width:
        return False
    return all(
        not old.n_shifts
        and new.entries == old.entries[: len(new.entries)]
        and old.entries[-1].record.depth - new.entries[-1].record.depth <= old.rewindable
        for old, new in edited(history, op, ruling.after)
        if new.entries
    )


PROMISES = (Rule("a window cache keeps what a rewind of n_rollback tokens needs", _rewinds_within_rollback),)


class EngineTarget:
    name = "engine"
    devices = ("cpu", "cuda", "simulated")

    def __init__(self, backend: str = "cpu") -> None:
        get_backend(backend)  # so that a missing one is reported before any case runs
        self.backend = backend

    @functools.cached_property
    def version(self) -> str:
        """Not before it is asked for: a subclass may run where kvcheck is only lent."""
        return importlib.metadata.version("kvcheck")

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        spec = model.memory_spec
        menu: dict[str, tuple[Any, ...]] = {
            "n_ctx": (64, 12, 16, 24, 32, 48, 64, 96, 128, 128, 128, 320),
            "n_seq_max": (3, 1, 2, 2, 3, 4),
            "n_ubatch": (32, 1, 2, 3, 4, 4, 8, 8),
            "poison": (False, True, True, True),
        }
        if spec.attention:
            menu |= {"kv_unified": (True, True, False), "cache_type": ("f32", "f32", "f32", "f32", "f16", "q8_0")}
        if spec.windows:
            menu["swa_full"] = (False, False, False, True)
            menu["n_ctx"] += (96,) * 6  # a window cache evicts only where the full one is larger
        if spec.windows or spec.states:
            menu["n_rollback"] = (0, 0, 1, 2, 4)
        if self.backend != "cpu":
            menu["n_gpu_layers"] = (None, None, 1, 2)
        return Capabilities(
            extras=tuple(Extra),
            options=menu,
            limits=LIMITS,
            arithmetic=Arithmetic(rounds_alone=True),
            shares_arithmetic=True,
            images=True,
            promises=PROMISES,
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        if not isinstance(model, Model):
            raise Unsupported(f"the engine has no architecture for {model.arch}; choose another --target")
        memory = {option.name: getattr(options, option.name) for option in dataclasses.fields(MemoryOptions)}
        try:
            context = Context(
                model, backend=self.backend, n_gpu_layers=options.n_gpu_layers, poison=options.poison, **memory
            )
        except BackendError as error:
            raise Unsupported(str(error)) from None
        return EngineSession(context)


class EngineSession:
    def __init__(self, context: Context) -> None:
        self._context = context
        memory = context.memory
        self.clear = memory.clear
        self.seq_rm, self.seq_cp, self.seq_keep = memory.seq_rm, memory.seq_cp, memory.seq_keep
        self.seq_add, self.seq_div = memory.seq_add, memory.seq_div

    def decode(self, batch: Batch, *, abort: Callable[[], bool] | None = None, placed: bool = True) -> HostArray:
        return self._context.decode(batch if placed else dataclasses.replace(batch, positions=None), abort=abort)

    def save(self, seq: int | None, *, partial: bool = False, on_device: bool = False) -> bytes | DeviceState:
        return (self._context.save_state_on_device if on_device else self._context.save_state)(seq, partial=partial)

    def load(self, seq: int | None, snapshot: bytes | DeviceState, **form: bool) -> None:
        """A snapshot tells its own form."""
        self._context.load_state(snapshot, seq)

    def save_file(self, seq: int | None, path: Path) -> None:
        self._context.save_state_file(path, seq)

    def load_file(self, seq: int | None, path: Path) -> None:
        self._context.load_state_file(path, seq)

    def bounds(self, seq: int) -> tuple[int, int]:
        return self._context.memory.seq_pos_min(seq), self._context.memory.seq_pos_max(seq)

    def close(self) -> None:
        del self._context
