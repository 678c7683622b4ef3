"""A request reuses no more than a true common prefix, and nothing across a salt, an adapter or a picture."""

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Check, Failed, Reply
from kvcheck.protocols.promises import most_left_by

_BY_CHANCE = 7
"""A server that has seen a billion texts has so many random tokens in common with one, once in 500,000 times."""

WRONG_REUSE = Kind(
    "wrong reuse",
    effect="reuses tokens that it has no right to",
    expected="A request reuses no more than a true common prefix, and nothing across a salt.",
    assertion="reused = client.answers[{failure.request!r}].reused\nassert reused <= {failure.allowed}, reused",
)


class Reuse(Check):
    name = "reuse"

    def on_reply(self, reply: Reply) -> None:
        query, reused, features = reply.answer.query, reply.answer.reused, reply.features
        if reused is None:
            self.count(obstacle="the server did not say what it reused")
            return
        if not query.cache:
            most, obstacle = 0, ""
        elif query.novel and not features.shifts:
            most, obstacle = _BY_CHANCE, ""
        elif not features.fresh:
            most, obstacle = len(query.prompt), "the server may hold more than the case's own prefixes"
        elif features.shifts:
            most, obstacle = _n_seen_anywhere(reply), ""
        else:
            most, obstacle = _longest_seen(reply), ""
        self.count(obstacle=obstacle)
        if reused > most:
            message = f"request {query.id} reused {reused} tokens, where it may reuse {most}"
            raise Failed(WRONG_REUSE, message, request=query.id, allowed=most, leaks=True)


def _n_seen_anywhere(reply: Reply) -> int:
    """A server that moves cached tokens can reuse any that it has seen. It may be ahead of an unfinished answer."""
    query, seen = reply.answer.query, set[int]()
    for other in (each for each in reply.answers if each is not reply.answer or query.n > 1):
        if any(len(tokens) < other.query.max_tokens for tokens in other.completions):
            return len(query.prompt)
        seen.update(token for index in range(other.query.n) for token in other.text(index))
    return sum(token in seen for token in query.prompt)


def _longest_seen(reply: Reply) -> int:
    """The longest prefix that the server may have seen under the same salt and adapter."""
    query, lengths = reply.answer.query, [0]
    for other in reply.answers:
        same_key = (other.query.salt, other.query.adapter) == (query.salt, query.adapter)
        if same_key and (other is not reply.answer or query.n > 1):
            lengths.append(most_left_by(other, query))
    return min(max(lengths), len(query.prompt))
