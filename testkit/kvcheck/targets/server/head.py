"""A head for multi-token prediction. It needs no pass of its own, so its drafts wait on a job between two steps."""

from kvengine import Model
from kvengine.ext import HostArray


class Head:
    def __init__(self, model: Model) -> None:
        self._embedding = model.weights["token_embd.weight"]

    def drafts(self, logits: HostArray, token: int, n: int) -> list[int]:
        """The tokens after `token`, which was chosen from these logits. It is untrained, so most are rejected."""
        drafts = [token]
        for _ in range(n):
            likeness = self._embedding @ self._embedding[drafts[-1]]
            logits = logits + likeness / likeness.std()
            drafts.append(int(logits.argmax()))
        return drafts[1:]
