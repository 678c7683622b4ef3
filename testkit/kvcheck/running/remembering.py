"""Measuring a thing once for each target and model."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from kvcheck.models.protocol import AnyModel

T = TypeVar("T")

_measured: weakref.WeakKeyDictionary[AnyModel, dict[Hashable, tuple[object, Any]]] = weakref.WeakKeyDictionary()


def once(target: object, model: AnyModel, what: Hashable, measure: Callable[[], T]) -> T:
    known = _measured.setdefault(model, {})
    if (id(target), what) not in known:
        known[id(target), what] = target, measure()  # the target is kept so that no other takes its id
    result: T = known[id(target), what][1]
    return result
