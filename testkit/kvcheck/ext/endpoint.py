"""An OpenAI-style endpoint. By default it takes and returns token ids, as those of vLLM, SGLang and llama.cpp do."""

import itertools
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcheck.api_key import api_key
from kvcheck.ext.launcher import Launched
from kvcheck.ext.routes import ROUTES, UNSPELLED, Counted
from kvcheck.ext.streams import Streams
from kvcheck.protocols.client import Denied, Query, Update


class Misread(Denied):
    """An endpoint that takes text has made other tokens of it than were meant."""


class Endpoint:
    def __init__(self, url: str, model: str, without: Collection[str] = (), route: str = "ids") -> None:
        """`without` names the fields of a request that this server refuses, and `route` is one of `ROUTES`."""
        key = api_key()
        if not (key.isascii() and key.isprintable()):
            raise Denied("KVCHECK_API_KEY holds a line break, or another character that no header can carry")
        self._model, self._without, self._route = model, without, ROUTES[route]
        base = url.rstrip("/").removesuffix("/v1") if route == "ollama" else url
        self._streams = Streams(base, self._parse, {"Authorization": f"Bearer {key}"} if key else {})
        self._salt = secrets.token_hex(16)  # where salts are honoured, the cache is as good as empty
        self._queries: dict[str, Query] = {}
        self._held: dict[str, list[Update]] = {}
        self._early_ids: dict[tuple[str, int], list[int]] = {}
        self.abort = self._streams.abort

    def send(self, query: Query) -> None:
        salted = replace(query, salt=self._salt if query.cache else secrets.token_hex(16))
        body = {name: value for name, value in self._route.body(salted).items() if name not in self._without}
        self._queries[query.id], self._held[query.id] = query, []
        self._streams.open(query.id, self._route.path, {"model": self._model, **body}, query.n)

    def step(self) -> list[Update]:
        news: list[Update] = []
        while not news:
            for update in self._streams.step():
                news += self._passed_on(update, self._queries[update.id])
        return news

    def close(self) -> None:
        self._streams.close()

    def list_models(self) -> tuple[int, str]:
        return self._streams.call("/models")

    def counts(self) -> Mapping[str, int]:
        return {}

    def _parse(self, id: str, event: Any) -> Iterator[Update]:
        """A busy SGLang sends some ids an event before their logprobs. They wait for those."""
        for choice in event.get("choices") or ():
            if logprobs := (choice.get("logprobs") or {}).get("token_logprobs"):
                completion = id, choice.get("index") or 0
                ids = [*self._early_ids.get(completion, ()), *(choice.get("token_ids") or ())]
                choice["token_ids"], self._early_ids[completion] = ids[: len(logprobs)], ids[len(logprobs) :]
        return self._route.parse(id, event)

    def _passed_on(self, update: Update, query: Query) -> list[Update]:
        """Text is held back until its answer ends, since only then can it be told whether it says all."""
        if isinstance(update, Counted) and query.n > 1:  # some servers count each completion, and some their sum
            return []
        if not self._route.takes_text or update.refusal or update.postponed:
            return [update]
        self._held[query.id].append(update)
        has_ended = update.ended and update.index == query.n - 1
        return _as_far_as_sure(self._held.pop(query.id), query) if has_ended else []


def _as_far_as_sure(updates: list[Update], query: Query) -> list[Update]:
    """A whole answer in text. It counts as stopped from where its tokens are not known."""
    counted = next((each for each in reversed(updates) if isinstance(each, Counted)), Counted(query.id))
    if query.n == 1 and counted.n_read != len(query.prompt):
        raise Misread(f"the endpoint counts {counted.n_read or 'no'} tokens in a prompt of {len(query.prompt)} letters")
    shown = [[token for each in updates if each.index == i for token in each.tokens] for i in range(query.n)]
    spelled = [[*itertools.takewhile(lambda token: token.id != UNSPELLED, tokens)] for tokens in shown]
    is_whole = all(len(tokens) >= query.max_tokens for tokens in shown)
    is_complete = is_whole or counted.n_generated == len(shown[0])
    if not is_complete or (query.n > 1 and spelled != shown):  # a token without text, such as NUL, may lie anywhere
        spelled = [[] for _ in shown]
    stopped = not is_complete or spelled != shown or any(each.stopped for each in updates)
    end = Update(query.id, reused=counted.reused, ended=True, stopped=stopped)
    return [replace(end, tokens=tokens, index=i) for i, tokens in enumerate(spelled)]


class LaunchedEndpoint(Endpoint):
    """One that it starts itself, under /v1. The keywords are those of `Launched`."""

    def __init__(self, command: Sequence[str], model: str = "model", **launching: Any) -> None:
        self._process = Launched(command, **launching)
        super().__init__(f"{self._process.url}/v1", model)

    def send(self, query: Query) -> None:
        with self._process.watched():
            super().send(query)

    def step(self) -> list[Update]:
        with self._process.watched():
            return super().step()

    def close(self) -> None:
        super().close()
        self._process.close()
