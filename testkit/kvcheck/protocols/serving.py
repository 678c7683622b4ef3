"""What kvcheck needs from a server."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from kvcheck.cases.operation import Operation
from kvcheck.cases.requests import Action, Request
from kvcheck.models.adapter import ADAPTERS
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.tolerance import Arithmetic
from kvcheck.protocols.client import Server
from kvcheck.protocols.promises import Promise

Options = Mapping[str, Any]
Text = tuple[int, ...]
SERVING_METHODS = ("options", "features", "start")


class Drawn(tuple[Any, ...]):
    """The values to draw for an option that may also be set to others."""

    others: tuple[Any, ...] = ()

    def or_set_to(self, *others: Any) -> "Drawn":
        self.others = others
        return self


@dataclass(frozen=True, kw_only=True)
class Features:
    """What a server does under one set of options."""

    capacity: int
    """The most tokens that a request may have, prompt and completion. A longer one may be refused or cut short."""
    pool: int | None = None
    """Where a server does not preempt: requests that together have more tokens than this may be refused."""
    fields: Collection[str] = ()
    """Which of a request's n, seed, salt, slot, cache, adapter, priority and images it takes."""
    actions: Collection[str] = ()
    """Which of save_slot, restore_slot, erase_slot and reset it has."""
    n_slots: int = 4
    """The bound on `n`, and on a slot's number."""
    edges: Sequence[int] = ()
    """The sizes of its blocks, batches and checkpoints. Prompts are made to part at their multiples."""
    events: Collection[str] = ("hits",)
    """What it can show. Hits are counted from its updates, and the others by its `counts`."""
    fresh: bool = True
    """Whether its cache is empty at the start, so that it can reuse only what the case sends."""
    promises: Sequence[Promise] = ()
    """What it is sure to reuse. Without any, only a baseline can show that a hit was lost."""
    levers: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Values of its options with which it may reuse more. They are tried on a lost hit, and by `kvcheck reuse`."""
    tiers: Sequence[Options] = ()
    """Sets of options with which what is evicted goes to another store. Short cases see that it is found again."""
    shifts: bool = False
    """Whether it moves cached tokens to other positions, and so may reuse more than a common prefix."""
    visible: Callable[[Text], Text] = tuple
    """The tokens that the model sees of a text, where a context shift drops some."""
    cache_type: str = "f32"
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    hparams: Mapping[str, Any] = field(default_factory=dict)
    """Hyperparameters that the engine hard-codes."""
    shares_arithmetic: bool = False
    """Whether it computes with kvengine's own graphs, so that no difference can be put down to the model."""
    image_size: int = 0
    """The most tokens that an image may take."""
    least_image_size: int = 1
    applies_adapters: bool = False
    """Whether a request's adapter is one of `ext.ADAPTERS`, which the oracle then applies too."""
    switches: Mapping[str, str] = field(default_factory=dict)
    """For fields that it takes only under an option: that option, which a case with such a field has on by default."""
    chats: bool = False
    """Whether to draw prompts that are chats in ChatML. It may send those as messages, through its template."""
    approximate: str = ""
    """Why its logits are not exact by design, if they are not, once a request reuses tokens or its context shifts."""
    untried: Sequence[str] = ()
    """What the server lacks, or the adapter never uses. Reports name them."""
    is_slow: bool = False
    """Whether a request takes so long that the short cases have pairs only in a run with more cases than usual."""
    as_worker: bool = False
    """Whether the adapter is the scheduler's worker. It gives no logprobs, and compares reads in `ext.Slots`."""

    def objection(self, op: Operation) -> str | None:
        """Why this operation must not be sent, if it must not."""
        if isinstance(op, Action) and op.name not in self.actions:
            return f"the server has no {op.name}"
        if isinstance(op, Request):
            if lacking := [name for name in op.extras() if name not in self.fields]:
                return f"the server takes no {lacking[0]}"
            if any(not self.least_image_size <= length <= self.image_size for _, length, _ in op.images):
                return f"the server takes images of {self.least_image_size} to {self.image_size} tokens"
            if self.applies_adapters and op.adapter not in (None, *ADAPTERS):
                return f"the server has only the adapters {', '.join(ADAPTERS)}"
        if max([op.n - 1 if isinstance(op, Request) else 0, *op.ids()]) >= self.n_slots:
            return f"the server has only {self.n_slots} slots"
        return None


@runtime_checkable
class ServingTarget(Protocol):
    """A server. It may also have what `declarations.py` lists."""

    name: str

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """The values to draw for each option. The first is its default. Repeat a value to make it likelier."""

    def features(self, model: AnyModel, options: Options) -> Features:
        """Here and below, `options` has a value for every option."""

    def start(self, model: AnyModel, options: Options) -> Server:
        """A server with an empty cache. Raise `kvcheck.Unsupported` for a model or options that it lacks."""


@runtime_checkable
class FarReaching(Protocol):
    """A `ServingTarget` that can take the sizes of a real deployment. Without this, all its cases stay small."""

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        """Values to draw instead of those of `options`: with room for so many tokens, and requests at once."""
