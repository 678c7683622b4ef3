"""What comes before the scheduler: a request's pictures become tokens, and its adapter chooses a model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kvcheck import Query, Update
from kvcheck.ext import adapted, draft_model
from kvengine import Model

from .scheduler import Scheduler, Settings


class Front:
    """A context holds one model's memory, so each adapter has a scheduler of its own."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._schedulers: dict[str | None, Scheduler] = {}
        self._scheduler_for(None)

    def send(self, query: Query) -> None:
        prompt = list(query.prompt)
        for start, length, picture in query.images:
            prompt[start : start + length] = self._encoded(picture, length)
        self._scheduler_for(query.adapter).send(replace(query, prompt=tuple(prompt)))

    def _encoded(self, picture: int, length: int) -> list[int]:
        """Tokens from the upper half of the vocabulary, which no prompt has."""
        half = self._model.n_vocab // 2
        return [half + (7 * picture + i) % half for i in range(length)]

    def _scheduler_for(self, adapter: str | None) -> Scheduler:
        if adapter not in self._schedulers:
            model = adapted(self._model, adapter)
            drafter = draft_model(model) if self._settings.n_draft and not self._settings.mtp else model
            self._schedulers[adapter] = Scheduler(model, drafter, self._settings)
        return self._schedulers[adapter]

    def step(self) -> Iterator[Update]:
        for scheduler in self._schedulers.values():
            yield from scheduler.step()

    def abort(self, id: str) -> None:
        for scheduler in self._schedulers.values():
            scheduler.abort(id)

    def reset(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.reset()

    def counts(self) -> Mapping[str, int]:
        return sum((Counter(scheduler.counts()) for scheduler in self._schedulers.values()), Counter())

    def close(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.close()
