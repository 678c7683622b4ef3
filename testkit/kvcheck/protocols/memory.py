"""What kvcheck needs from a memory."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from kvcheck.cases.case import ContextOptions
from kvcheck.cases.operation import Extra, Operation
from kvcheck.cases.ops import FURTHER_OPS, OPS, Load, Relay
from kvcheck.errors import UsageError
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.contract import Duty, Ruling, needs_axes
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import Arithmetic
from kvengine import Batch, Refused
from kvengine.ext import unknown


class CannotShift(Refused):
    """Refuses a shift or a divide because this memory supports none, which the contract allows."""


@dataclass(frozen=True)
class Rule:
    text: str
    applies: Callable[[History, Any, Ruling], bool]
    """Given the history before an operation, the operation, and the contract's ruling on it."""


def _needs_the_bytes(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, Load | Relay):
        return False
    return history.origins[op.slot].save.device and (isinstance(op, Relay) or op.damages)


def _may_not_resume(history: History, op: Operation, ruling: Ruling) -> bool:
    return Extra.ABORT in op.needs() and ruling.duty is not Duty.MUST_ACCEPT


_ALWAYS = (
    Rule("a snapshot on the device has no bytes to damage or to pass on", _needs_the_bytes),
    Rule("a decode is aborted only if it must be accepted, as the rest of it has to follow", _may_not_resume),
)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    ops: Collection[str] = OPS
    """The operations that the session has, by their names in a case file."""
    extras: Collection[Extra] = ()
    """The further calls that it has. `Session` says what each needs.

    Where `ops` is narrowed, `relay`, `decode_aborted` and `decode_unplaced` are sent only if it names them too.
    """
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values to draw for each context option. Repeat a value to make it likelier. Others keep their defaults."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """The most that a few far cases may set each option to, and a `position`. Without any, all cases stay small."""
    hparams: Mapping[str, Any] = field(default_factory=dict)
    """Hyperparameters that the engine hard-codes. Tiny models are built with these values."""
    preconditions: Sequence[Rule] = ()
    """What the engine's docs forbid. Such an operation is never sent."""
    quirks: Sequence[Rule] = ()
    """What the engine does surprisingly, but not against its docs. Such an operation is sent only in a strict run."""
    refusals: Sequence[Rule] = ()
    """What the engine's docs allow it to refuse, beyond what the contract allows."""
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    asks_pos_min: bool = False
    """Whether callers must ask `seq_pos_min` before an edit that brings a token back into its window."""
    shares_arithmetic: bool = False
    """Whether it computes with kvengine's own graphs, so that no difference can be put down to the model."""
    untried: Sequence[str] = ()
    """Calls and options of the engine that the adapter never uses. Reports name them."""
    images: bool = False
    """Whether `decode` takes `Batch.patches`, and positions that skip, if the model does."""
    promises: Sequence[Rule] = ()
    """What the engine's docs say that it accepts, although the contract would let it refuse."""

    def __post_init__(self) -> None:
        if stray := [name for name in self.ops if name not in (*OPS, *FURTHER_OPS, "bounds", "forward", "close")]:
            raise UsageError(f"in the adapter's Capabilities(ops=...): {unknown('operation', stray[0], OPS)}")
        if stray := [name for name in self.extras if name not in tuple(Extra)]:
            raise UsageError(f"in the adapter's Capabilities(extras=...): {unknown('extra', stray[0], Extra)}")
        if empty := [
            name
            for name, values in self.options.items()
            if not isinstance(values, Sized) or isinstance(values, str) or not len(values)
        ]:
            raise UsageError(f"in the adapter's Capabilities(options=...): {empty[0]} needs a list of values to draw")

    def objection(self, history: History, op: Operation, ruling: Ruling, *, strict: bool = False) -> str | None:
        """Why this operation must not be sent, if it must not."""
        if op.name not in self.ops and not (op.name in FURTHER_OPS and set(OPS).issubset(self.ops)):
            return f"the target has no {op.name}"
        if lacking := op.needs().difference(self.extras):
            return f"the target has no {min(lacking)}"
        rules = (*_ALWAYS, *self.preconditions, *(() if strict else self.quirks))
        if not self.images and needs_axes(history, op, ruling):
            return "the target takes no images, and no positions that skip"
        return next((rule.text for rule in rules if rule.applies(history, op, ruling)), None)


class Session(Protocol):
    """One context. To refuse an operation, raise `kvcheck.Refused`. Only the declared operations are needed.

    Each of `Capabilities.extras` adds a way to be called:

    PARTIAL, ON_DEVICE   `save` and `load` get `partial=True`, `on_device=True` or both.
    FILE                 `save_file(seq, path)` and `load_file(seq, path)`.
    RELAY                `load` gets snapshots of other sessions, which have other options.
    CORRUPTION           `load` gets bytes with a bit flipped, or with more at the end.
    WIPE                 `clear(data=True)`.
    ABORT                `decode(batch, abort=f)` calls `f()` now and then. Once that is true it raises
                         `kvcheck.Aborted`, and `bounds` must tell which tokens were kept.
    UNPLACED             `decode(batch, placed=False)` leaves the batch's positions to the engine.
    """

    def decode(self, batch: Batch) -> ArrayLike:
        """The batch has all its columns, and a tuple of sequences for each token. Return the rows that it asks for."""

    def seq_rm(self, seq: int | None, p0: int | None, p1: int | None) -> None: ...
    def seq_cp(self, src: int, dst: int, p0: int | None, p1: int | None) -> None: ...
    def seq_keep(self, seq: int) -> None: ...
    def seq_add(self, seq: int, p0: int | None, p1: int | None, delta: int) -> None: ...
    def seq_div(self, seq: int, p0: int | None, p1: int | None, d: int) -> None: ...
    def clear(self) -> None: ...
    def save(self, seq: int | None) -> Any: ...
    def load(self, seq: int | None, snapshot: Any) -> None: ...

    def bounds(self, seq: int) -> tuple[int, int]:
        """The lowest and highest position held, or (-1, -1). Optional."""

    def forward(self, tokens: Sequence[int]) -> ArrayLike:
        """A row of logits for each token, from position 0, computed without any cache. Optional."""

    def close(self) -> None:
        """Optional."""


@runtime_checkable
class Target(Protocol):
    """A memory. It may also have what `declarations.py` lists."""

    name: str

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        """Called with the default options too, to learn which to draw."""

    def open(self, model: AnyModel, options: ContextOptions) -> Session:
        """A fresh context. Raise `kvcheck.Unsupported` for a model or options that the engine lacks."""
