"""Finding where two backends first disagree."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvengine._backends.base import Backend, HostArray
from kvengine._batch import Batch
from kvengine._context import Context
from kvengine._model import Model


@dataclass(frozen=True)
class Difference:
    node: str
    op: str
    error: float
    """The relative L2 distance of the node's two results."""


def first_difference(
    model: Model,
    batch: Batch,
    backend: str | Backend,
    reference: str | Backend = "cpu",
    *,
    tolerance: float = 1e-4,
    **options: Any,
) -> Difference | None:
    """Decode `batch` on both backends, and name the first node whose results differ by more than `tolerance`."""
    # Poison makes the cells that were never written equal, so whole caches can be compared.
    got, wanted = (Context(model, backend=b, keep_all=True, poison=True, **options) for b in (backend, reference))
    got.decode(batch)
    wanted.decode(batch)
    for node in wanted.plan.nodes:
        if node.kind in ("op", "in-place"):
            error = _distance(got.tensor(node.name), wanted.tensor(node.name))
            if not error <= tolerance:
                return Difference(node.name, node.op, error)
    return None


def _distance(got: HostArray, wanted: HostArray) -> float:
    defined = ~(np.isnan(got) & np.isnan(wanted))
    got, wanted = got[defined].astype(np.float64), wanted[defined].astype(np.float64)
    return float(np.linalg.norm(got - wanted) / max(float(np.linalg.norm(wanted)), 1e-30))
