"""The reference logits of whole texts, for the serving level. Texts that share a prefix share its records."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvcheck.oracle.history import Entry, Record
from kvcheck.oracle.onepass import OnePass
from kvcheck.oracle.reference import reference_logits
from kvengine import Model
from kvengine.ext import HostArray

_MOST_NODES, _MOST_LOGITS = 2_000, 30_000_000


@dataclass(eq=False, slots=True)
class Node:
    """A token, after all those on the path to it."""

    entry: Entry
    logits: HostArray
    children: dict[int, "Node"] = field(default_factory=dict)


class Texts:
    def __init__(self, model: Model, *, with_records: bool = False) -> None:
        """Filling in the records, which only an explanation needs, is slow and keeps a state for each token."""
        self._model, self._fast = model, None if with_records else OnePass(model)
        self._roots: dict[int, Node] = {}
        self.size = 0

    def path(self, text: Sequence[int]) -> list[Node]:
        """A node for each token."""
        path: list[Node] = []
        children = self._roots
        while len(path) < len(text) and (node := children.get(text[len(path)])):
            path.append(node)
            children = node.children
        if new := entries(text[len(path) :], len(path)):
            self.size += len(new)
            past = [node.entry for node in path]
            rows = self._fast.logits([(past, new)]) if self._fast else reference_logits(self._model, past, new)
            for entry, logits in zip(new, rows, strict=True):
                path.append(children.setdefault(entry.record.token, Node(entry, logits)))
                children = path[-1].children
        return path


_remembered = functools.lru_cache(maxsize=4)(Texts)


def texts_of(model: Model) -> Texts:
    """With what earlier cases have asked for, unless that is much."""
    if _remembered(model).size > min(_MOST_NODES, _MOST_LOGITS // model.n_vocab):
        _remembered.cache_clear()
    return _remembered(model)


def entries(tokens: Sequence[int], start: int) -> list[Entry]:
    return [Entry(Record(token, pos + 1), pos) for pos, token in enumerate(tokens, start)]


def logprob_error(logits: HostArray, token: int, logprob: float | None, top: Sequence[float]) -> float:
    """An estimate of the row's relative L2 distance, from the few logprobs that a server gives. NaN is infinite."""
    wanted = logits - np.logaddexp.reduce(logits)
    errors = np.array(top) - np.sort(wanted)[::-1][: len(top)]
    if logprob is not None:
        errors = np.append(errors, logprob - wanted[token])
    error = float(np.sqrt(errors @ errors / len(errors) / (logits @ logits / len(logits))))
    return np.inf if np.isnan(error) else error
