"""An endpoint as a target. kvcheck neither starts nor stops it, and sends nothing anywhere else."""

import contextlib
import functools
import http.client
import json
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Stuck, Unsupported, UsageError
from kvcheck.ext import Answer, Client, Denied, Endpoint, Options, Promise, Reproducer, ServedModel, Source, options_of
from kvengine.ext import unknown

_BROKEN = (OSError, Stuck, http.client.HTTPException)
_WEAKEST_SLACK = 68
"""The most that any server with a target computes again of the previous prompt, under its default options."""
_OPTIONAL = ("cache_prompt", "cache_salt", "return_tokens_as_token_ids", "return_token_ids", "ignore_eos", "grammar")
"""The fields of a request that only some servers know."""


@dataclass(frozen=True)
class _Offer:
    """What an endpoint was found to do."""

    refused_fields: tuple[str, ...]
    can_leave_its_cache_out: bool


class OpenAiTarget:
    name = "openai"
    examples = 8
    install = "start a server, and give its --url"

    def __init__(self, url: str | None = None) -> None:
        if url is None:
            raise UsageError("--target openai needs the --url of a server that you run, up to and including /v1")
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise UsageError("--url must start with http:// or https:// and a host; a key goes in KVCHECK_API_KEY")
        self._url = url
        self._served = _list_models(url, f"{url} does not answer")
        self._offers: dict[str, _Offer] = {}

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """Nothing is drawn. They say what the server was started with, and what it promises to reuse."""
        promise = {"reuse_slack": (_WEAKEST_SLACK,), "reuses_prefixes": (False,)}
        return {"n_ctx": (96,), "block_size": (16,), "cache_type": ("f16",), **promise}

    def features(self, model: AnyModel, options: Options) -> Features:
        can_leave_out = self._offer(model, options).can_leave_its_cache_out
        return Features(
            capacity=options["n_ctx"],
            fields=("seed", "cache") if can_leave_out else ("seed",),
            untried=() if can_leave_out else ("a request without the cache (the server ignores cache_salt)",),
            edges=(options["block_size"],),
            fresh=False,
            promises=[Promise("it goes on from the previous request", functools.partial(_promised, options))],
            arithmetic=Arithmetic(options["cache_type"], f32_angles=True),
        )

    def start(self, model: AnyModel, options: Options) -> Endpoint:
        return _Remote(self._url, self._name(model), self._offer(model, options).refused_fields)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model = case.build_model()
        refused = self._offer(model, options_of(self, case)).refused_fields
        start = f"Endpoint({self._url!r}, {self._name(model)!r}, {refused})"
        return Reproducer(title="Written for a running server.", start=start).write(outcome, folder)

    def _offer(self, model: AnyModel, options: Options) -> _Offer:
        name = self._name(model)
        if name not in self._offers:
            length = max(min(2 * options["block_size"] + 1, options["n_ctx"] - 1), 1)
            self._offers[name] = _find_offer(self._url, name, [1 + i % 100 for i in range(length)])
        return self._offers[name]

    def _name(self, model: AnyModel) -> str:
        """The server's name for the model."""
        if isinstance(model, ServedModel):
            if model.name not in self._served:
                raise UsageError(
                    f"--model is not a path here. At {self._url}: {unknown('model', model.name, self._served)}"
                )
            return model.name
        if (path := getattr(model, "path", None)) is None:
            raise UsageError(f"--target openai needs --model: the served model's path, or one of {self._served}")
        alike = [name for name in self._served if Path(name).name == Path(path).name] or self._served
        if len(alike) != 1:
            raise UsageError(f"{self._url} serves {self._served}, and it is not clear which of them is {path}")
        return alike[0]


class _Remote(Endpoint):
    """Nobody starts it again. So if it dies, no case can be replayed, and whatever failed is put down to that."""

    def __init__(self, url: str, model: str, without: Sequence[str]) -> None:
        super().__init__(url, model, without)
        self._url = url

    def close(self) -> None:
        super().close()
        _list_models(self._url, f"the server at {self._url} is gone, and its own log may say why")


def _promised(options: Options, source: Source) -> int:
    """Nothing is promised past an aborted request, which the server may still be computing."""
    if source.since or any(each.aborted for each in source.all_requests[-2:]):
        return 0
    if options["reuses_prefixes"]:
        return source.n_shared - int(options["reuse_slack"])
    return source.n_prompt - int(options["reuse_slack"]) if source.has_the_prompt else 0


def _find_offer(url: str, name: str, prompt: Sequence[int]) -> _Offer:
    """By the simplest requests. What a server cannot do here is a feature that it lacks, and no finding."""

    def ask(without: Sequence[str], *, cache: bool = True) -> Answer:
        with contextlib.closing(_Remote(url, name, without)) as server:
            client = Client(server)
            try:
                client.request("a", prompt, cache=cache)
                client.wait()
            except Denied as denial:
                raise UsageError(str(denial)) from None
            except _BROKEN as error:
                raise UsageError(f"{url} does not answer a first request: {error}") from None
            return client.answers["a"]

    refused: list[str] = []
    while refusal := (answer := ask(refused)).refusal:
        named = [field for field in _OPTIONAL if field in refusal and field not in refused]
        if not named:
            raise Unsupported(
                f"the endpoint refuses a prompt of {len(prompt)} token ids, which kvcheck needs: {refusal}"
            )
        # Some servers take a grammar only without ignore_eos, and the grammar does the work of both.
        refused.append("ignore_eos" if named == ["grammar"] and "ignore_eos" not in refused else named[0])
    if not answer.completions[0] and not answer.stopped:
        raise Unsupported("the endpoint returns no token ids, which kvcheck needs")
    return _Offer(tuple(refused), can_leave_its_cache_out=not ask(refused, cache=False).reused)


def _list_models(url: str, if_silent: str) -> list[str]:
    try:
        status, text = Endpoint(url, "").list_models()
    except Denied as denial:
        raise UsageError(str(denial)) from None
    except (*_BROKEN, ValueError) as error:
        raise UsageError(f"{if_silent}: {error}") from None
    try:
        return [each["id"] for each in json.loads(text)["data"]]
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{url}/models gave no list of models, but {status} {text[:200]}") from None
