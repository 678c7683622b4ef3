"""An endpoint as a target. kvcheck neither starts nor stops it, and sends nothing anywhere else."""

import functools
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, UsageError
from kvcheck.ext import ROUTES, Endpoint, Options, Promise, Reproducer, ServedModel, Source, options_of
from kvcheck.targets.openai.offer import Offer, find_offer
from kvcheck.targets.openai.remote import Remote, list_models
from kvengine.ext import unknown

_WEAKEST_SLACK = 68
"""The most that any server with a target computes again of the previous prompt, under its default options."""


class OpenAiTarget:
    name = "openai"
    examples = 8
    install = "start a server, and give its --url"

    def __init__(
        self,
        url: str | None = None,
        route: Literal["best", "ids", "text", "chat", "ollama"] = "best",
        assume_hits: bool = False,
    ) -> None:
        """With `assume_hits`, a run may pass on a server that has its cache on, but does not say what it reuses."""
        if url is None:
            raise UsageError("--target openai needs the --url of a server that you run, up to and including /v1")
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise UsageError("--url must start with http:// or https:// and a host; a key goes in KVCHECK_API_KEY")
        self._url, self._assumes_hits = url, assume_hits
        self._routes = [*ROUTES] if route == "best" else [route]
        self._served = list_models(url, f"{url} does not answer")
        self._offers: dict[str, Offer] = {}

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """Nothing is drawn. They say what the server was started with, and what it promises to reuse."""
        promise = {"reuse_slack": (_WEAKEST_SLACK,), "reuses_prefixes": (False,)}
        return {"n_ctx": (96,), "block_size": (16,), "cache_type": ("f16",), **promise}

    def features(self, model: AnyModel, options: Options) -> Features:
        offer = self._offer(model, options)
        # Ollama's cache is always on. Where hits are not seen, it cannot be seen either whether a request has none.
        assumes_hits = not offer.counts_hits and (self._assumes_hits or offer.route == "ollama")
        fields, untried = ["seed"], []
        if offer.can_leave_its_cache_out and not assumes_hits:
            fields.append("cache")
        else:
            untried.append("a request without the cache (the server ignores cache_salt)")
        if offer.most_completions > 1:
            fields.append("n")
        else:
            untried.append("several completions (the server takes no n)")
        if not offer.counts_hits:
            untried.append("the checks of reuse and of hits (the server does not count cached tokens)")
        if ROUTES[offer.route].takes_text:
            untried.append(f"an abort among tokens (on the route {offer.route}, an answer is read whole)")
        return Features(
            capacity=options["n_ctx"],
            fields=fields,
            untried=untried,
            n_slots=offer.most_completions,
            events=() if assumes_hits else ("hits",),
            edges=(options["block_size"],),
            fresh=False,
            promises=[Promise("it goes on from the previous request", functools.partial(_promised, options))],
            arithmetic=Arithmetic(options["cache_type"], f32_angles=True),
        )

    def start(self, model: AnyModel, options: Options) -> Endpoint:
        return Remote(*self._arguments(model, options))

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        start = f"Endpoint{self._arguments(case.build_model(), options_of(self, case))}"
        return Reproducer(title="Written for a running server.", start=start).write(outcome, folder)

    def _arguments(self, model: AnyModel, options: Options) -> tuple[str, str, Sequence[str], str]:
        offer = self._offer(model, options)
        return self._url, self._name(model), offer.refused_fields, offer.route

    def _offer(self, model: AnyModel, options: Options) -> Offer:
        name = self._name(model)
        if name not in self._offers:
            length = max(min(2 * options["block_size"] + 1, options["n_ctx"] - 1), 1)
            self._offers[name] = find_offer(self._url, name, self._routes, length)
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
        tagged = [name for name in self._served if name == f"{Path(path).stem}:latest"]  # as Ollama names a model
        alike = [name for name in self._served if Path(name).name == Path(path).name] or tagged or self._served
        if len(alike) != 1:
            raise UsageError(f"{self._url} serves {self._served}, and it is not clear which of them is {path}")
        return alike[0]


def _promised(options: Options, source: Source) -> int:
    """Nothing is promised past an aborted request, which the server may still be computing."""
    if source.since or any(each.aborted for each in source.all_requests[-2:]):
        return 0
    if options["reuses_prefixes"]:
        return source.n_shared - int(options["reuse_slack"])
    return source.n_prompt - int(options["reuse_slack"]) if source.has_the_prompt else 0
