"""The serving contract, for one request that has ended."""

from collections.abc import Collection

from kvcheck.cases.outcome import Failure, Kind
from kvcheck.targets.serving.client import Answer, common_length
from kvcheck.targets.serving.protocol import Features


def breach(answer: Answer, answers: Collection[Answer], features: Features) -> Failure | None:
    """All of the contract but the logprobs."""
    query = answer.query
    who, oversized = f"request {query.id}", _size(answer) // query.n > features.capacity
    if answer.refusal and not oversized and not _crowded(answer, features):
        return Failure(Kind.WRONG_REFUSAL, f"{who} fits, but was refused: {answer.refusal}", request=query.id)
    for tokens in answer.completions:
        short = len(tokens) < query.max_tokens and not (answer.aborted or answer.refusal or oversized)
        if short or len(tokens) > query.max_tokens:
            message = f"{who} asked for {query.max_tokens} tokens, and got {len(tokens)}"
            return Failure(Kind.WRONG_SHAPE, message, request=query.id)
    if answer.reused and answer.reused > (most := _reusable(answer, answers, features)):
        message = f"{who} reused {answer.reused} tokens, where it may reuse {most}"
        return Failure(Kind.WRONG_REUSE, message, request=query.id, allowed=most, leaks=True)
    return None


def _size(answer: Answer) -> int:
    return answer.query.n * (len(answer.query.prompt) + answer.query.max_tokens)


def _crowded(answer: Answer, features: Features) -> bool:
    return features.pool is not None and sum(map(_size, (answer, *answer.alongside))) > features.pool


def _reusable(answer: Answer, answers: Collection[Answer], features: Features) -> int:
    """The longest prefix that the server may have seen under the same salt and adapter."""
    prompt, lengths = answer.query.prompt, [0]
    if not answer.query.cache or features.shifts or not features.fresh:
        return len(prompt) * answer.query.cache
    for other in answers:
        same_key = (other.query.salt, other.query.adapter) == (answer.query.salt, answer.query.adapter)
        if same_key and (other is not answer or other.query.n > 1):
            for text in map(other.text, range(other.query.n)):
                common = common_length(text, prompt)
                unseen = _size(other) // other.query.n - len(text)  # it may have got further than we heard
                lengths.append(common + unseen * (common == len(text)))
    return min(max(lengths), len(prompt))
