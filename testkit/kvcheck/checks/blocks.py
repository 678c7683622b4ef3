"""Where a target is its scheduler's worker: each order can be carried out, and each token reads its own prefix."""

from collections.abc import Mapping

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Check, Failed, Reply
from kvcheck.protocols.client import READS, Breach
from kvcheck.protocols.fingerprints import Completion
from kvcheck.protocols.serving import Features

WRONG_BLOCKS = Kind(
    "wrong blocks",
    effect="makes the scheduler hand out the wrong blocks",
    expected="The worker can carry out each step, and every token reads what its own prefix computed.",
    signs=lambda failure: (f"Breach: {failure.message}",),
    gist=lambda failure: failure.message,
)


WRONG_TOKENS = Kind(
    "wrong tokens",
    effect="is answered with tokens that are not its own",
    expected="A request is given the tokens that the worker computed for its own text.",
    assertion="""\
answer = client.answers[{failure.request!r}]
assert all(Completion(answer.query, i).begins_with(answer.text(i)) for i in range(answer.query.n)), answer.completions
""",
)


class Blocks(Check):
    """The worker compares, and raises a `Breach`. What it does not say that it compared is not taken as judged."""

    name = "blocks"
    sees_contents = True

    def on_reply(self, reply: Reply) -> None:
        """A fingerprint decides each token, so the checker knows them as well as the worker does."""
        answer, query = reply.answer, reply.answer.query
        for index in range(query.n) if reply.features.as_worker else ():
            if not Completion(query, index).begins_with(answer.text(index)):
                message = f"request {query.id} was given tokens that its own text does not lead to"
                raise Failed(WRONG_TOKENS, message, request=query.id)

    def on_counts(self, features: Features, counts: Mapping[str, int]) -> None:
        if counts.get(READS):
            self.count(counts[READS])
        elif features.as_worker:
            self.count(obstacle="the worker compared no slot")


def breached(breach: Breach) -> Failed:
    return Failed(WRONG_BLOCKS, breach.what, explanation=breach.detail, request=breach.request, leaks=breach.leaks)
