"""A few set-ups that have every value of every setting, and as many pairs of values as they can."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.models.building import hparam_draws
from kvengine import ModelError

Menu = Mapping[str, Sequence[Any]]


class Covering:
    """It chooses greedily, and remembers what it has chosen."""

    def __init__(self, *chosen: Mapping[str, Any]) -> None:
        self._n_used: Counter[frozenset[tuple[str, str]]] = Counter()
        for each in chosen:
            self._note(each)

    def choose(self, menu: Menu, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each setting that is not `given`."""
        chosen = dict(given)
        for name in [name for name in menu if name not in given]:
            chosen[name] = min(_worth_trying(menu[name]), key=lambda value: self._staleness(name, value, chosen))
        self._note(chosen)
        return chosen

    def _note(self, chosen: Mapping[str, Any]) -> None:
        settings = [(name, repr(value)) for name, value in chosen.items()]
        self._n_used.update(map(frozenset, itertools.combinations_with_replacement(settings, 2)))

    def _staleness(self, name: str, value: Any, others: Mapping[str, Any]) -> tuple[bool, int, int]:
        own = name, repr(value)
        n_pairs_seen = sum(frozenset({own, (other, repr(each))}) in self._n_used for other, each in others.items())
        n_uses = self._n_used[frozenset({own})]
        return n_uses > 0, n_pairs_seen, n_uses


def _worth_trying(values: Sequence[Any]) -> list[Any]:
    """Of many numbers: the usual one, the least and the most."""
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 4 and all(type(value) is int for value in distinct):
        return [*dict.fromkeys((distinct[0], min(distinct), max(distinct)))]
    return distinct


def other_models(blank: Case) -> Iterator[Case]:
    """The first has the second value of each hyperparameter that is drawn, and so on."""
    draws = hparam_draws(blank.build_model())
    for i in range(1, max(map(len, draws.values()), default=0)):
        values = {name: each[i] for name, each in draws.items() if i < len(each) and name not in blank.model}
        with contextlib.suppress(ModelError):  # these values may not suit the given ones
            (case := replace(blank, model={**values, **blank.model})).build_model()
            if values:
                yield case
