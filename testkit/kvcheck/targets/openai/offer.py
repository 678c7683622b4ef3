"""Finding out what an endpoint offers, by the simplest requests. What it cannot do there is no finding."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcheck import Unsupported, UsageError
from kvcheck.ext import ROUTES, Answer, Client, Denied, Misread
from kvcheck.targets.openai.remote import BROKEN, Remote

_OPTIONAL = (
    *("cache_prompt", "cache_salt", "return_tokens_as_token_ids", "return_token_ids"),
    *("ignore_eos", "grammar", "top_k"),
)
"""The fields of a request that only some servers know."""
_HARD_TO_SAY = (32, 32, 0)
"""A server may trim a text, merge its spaces, or end it at a NUL."""


@dataclass(frozen=True, kw_only=True)
class Offer:
    route: str
    refused_fields: tuple[str, ...] = ()
    gives_logprobs: bool = False
    counts_hits: bool = False
    can_leave_its_cache_out: bool = False
    most_completions: int = 1


class _Unfit(Exception):
    """Why a route is of no use."""


def find_offer(url: str, name: str, routes: Sequence[str], length: int) -> Offer:
    """That of the first route which gives logprobs. `length` is that of a prompt which would be cached."""
    prompt = [*_HARD_TO_SAY, *(1 + i % 100 for i in range(length))][:length]
    probe, usable, reasons = _Probe(url, name, prompt), [], []
    for route in routes:
        try:
            usable.append(offer := probe.simplest(route))
        except _Unfit as reason:
            reasons.append(f"{route}: {reason}")
            continue
        if offer.gives_logprobs:
            return probe.further(offer)
    if usable:  # the run will say what it could not judge
        return probe.further(usable[0])
    raise Unsupported(
        "the endpoint offers neither token ids, which kvcheck needs of a real model, nor the logprobs of a text that "
        f"a model from `kvcheck make` reads letter by letter. By route: {'; '.join(reasons)}"
    )


@dataclass(frozen=True)
class _Probe:
    url: str
    name: str
    prompt: Sequence[int]

    def simplest(self, route: str) -> Offer:
        """One request, without the optional fields that are refused."""
        offer = Offer(route=route)
        while refusal := (answer := self._ask(offer, {})).refusal:
            refused = offer.refused_fields
            named = [field for field in _OPTIONAL if field in refusal and field not in refused]
            if not named:
                raise _Unfit(refusal[:120])
            # Some servers take a grammar only without ignore_eos, and the grammar does the work of both.
            field = "ignore_eos" if named == ["grammar"] and "ignore_eos" not in refused else named[0]
            offer = replace(offer, refused_fields=(*refused, field))
        tokens = answer.completions[0]
        if ROUTES[route].takes_text and not tokens:  # the likeliest token may be one that has no text
            tokens = replace(self, prompt=self.prompt[::-1])._ask(offer, {}).completions[0]
            if not tokens:
                raise _Unfit("it gives no logprobs")
        if not tokens and not answer.stopped:
            raise _Unfit("it returns no token ids")
        return replace(offer, gives_logprobs=not tokens or tokens[0].logprob is not None)

    def further(self, offer: Offer) -> Offer:
        uncached = self._ask(offer, {"cache": False})
        is_counted = uncached.reused is not None or self._ask(offer, {}, {}).reused is not None  # some leave out a 0
        most = next((n for n in (3, 2) if offer.route != "ollama" and self._takes(offer, n)), 1)
        return replace(
            offer, counts_hits=is_counted, can_leave_its_cache_out=not uncached.reused, most_completions=most
        )

    def _takes(self, offer: Offer, n: int) -> bool:
        """A server may also ignore `n`."""
        answer = self._ask(offer, {"n": n})
        return not answer.refusal and all(len(tokens) == 1 for tokens in answer.completions)

    def _ask(self, offer: Offer, *requests: dict[str, Any]) -> Answer:
        """The prompt once for each set of fields, in turn. Returns the last answer."""
        with contextlib.closing(Remote(self.url, self.name, offer.refused_fields, offer.route)) as server:
            client = Client(server)
            try:
                for id, fields in enumerate(requests):
                    client.request(str(id), self.prompt, **fields)
                    client.wait()
            except Misread as reason:
                raise _Unfit(str(reason).replace("the endpoint", "it")) from None
            except Denied as denial:
                raise UsageError(str(denial)) from None
            except BROKEN as error:
                raise UsageError(f"{self.url} does not answer a first request: {error}") from None
            return [*client.answers.values()][-1]
