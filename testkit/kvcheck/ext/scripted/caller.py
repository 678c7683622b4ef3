"""A library's own generation loop as a server. We are its caller, who keeps the cache from turn to turn."""

import abc
import contextlib
import itertools
import re
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kvcheck.cases.outcome import Outcome
from kvcheck.cases.text_files import write_text
from kvcheck.ext.scripted.program import Program
from kvcheck.models.protocol import AnyModel
from kvcheck.protocols.client import Client, Query, Token, Update

_MOST_KEPT = 4
_REFUSING = re.compile(r"not support|unsupported|only support|requires|has to be|cannot be used|NYI", re.IGNORECASE)
CHECK_ANSWER = '''\
def check_answer(prompt, answer, n_tokens, tolerance):
    """Each token comes with its logprob and the highest ones, if any. They must be those of a single pass."""
    assert len(answer) == n_tokens, f"it gave {len(answer)} tokens"
    rows = single_pass(prompt + [token for token, _, _ in answer[:-1]])[-n_tokens:]
    for i, ((token, logprob, top), row) in enumerate(zip(answer, rows)):
        got = [row.max() if logprob is None else logprob, *top]
        wanted = [row[token], *np.sort(row)[::-1][: len(top)]]
        assert np.allclose(got, wanted, rtol=0, atol=tolerance), f"token {i + 1} has logprobs {got}, and not {wanted}"
'''
"""For a dialect's definitions, which must also have `single_pass(tokens)`: the logprobs, as an array."""


class Kept(NamedTuple):
    """A cache that a call has left. Each name is a variable of the program."""

    cache: str
    text: str
    """The tokens that it holds."""


class Caller(abc.ABC):
    """Requests that wait together make one call, where the library takes a batch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.tolerance = 0.0
        """For the checks in the program's text, which do not run here."""
        self._waiting: list[Query] = []
        self._kept: list[Kept] = []
        self._numbers = itertools.count()
        self._counts: Counter[str] = Counter()

    @abc.abstractmethod
    def _may_join(self, batch: Sequence[Query], query: Query) -> bool: ...

    @abc.abstractmethod
    def _generate(self, batch: Sequence[Query]) -> list[int]:
        """Set `prompts`, and `answers`: a list of tokens for each completion. Return how much each request reused."""

    def send(self, query: Query) -> None:
        self._waiting.append(query)

    def abort(self, id: str) -> None:
        self._waiting = [query for query in self._waiting if query.id != id]

    def step(self) -> Iterator[Update]:
        if not self._waiting:
            return
        batch = [self._waiting.pop(0)]
        while self._waiting and self._may_join(batch, self._waiting[0]):
            batch.append(self._waiting.pop(0))
        reused, places = self._generate(batch), itertools.count()
        longest = max(query.max_tokens for query in batch)
        for i, query in enumerate(batch):
            for index, place in zip(range(query.n), places, strict=False):
                answer = (
                    f"answers[{place}]" if query.max_tokens == longest else f"answers[{place}][:{query.max_tokens}]"
                )
                self.program.expect(f"check_answer(prompts[{i}], {answer}, {query.max_tokens}, {self.tolerance:.2g})")
                tokens = [Token(*token) for token in self.program.ask(answer)]
                yield Update(query.id, tokens, index, reused[i], ended=True)

    def counts(self) -> Mapping[str, int]:
        return self._counts

    def close(self) -> None:
        self._kept.clear()

    def _longest_kept(self, query: Query) -> Kept | None:
        """Of those that the prompt goes on from."""
        before = list(query.prompt[:-1]) if query.cache else []
        fitting = [kept for kept in self._kept if (text := self.program[kept.text]) == before[: len(text)]]
        return max(reversed(fitting), key=self._length, default=None)

    def _length(self, kept: Kept | None) -> int:
        return len(self.program[kept.text]) if kept else 0

    def _set_prompts(self, batch: Sequence[Query], sources: Sequence[Kept | None]) -> list[int]:
        """What was kept goes by its name, since another release may have answered otherwise."""
        prompts = []
        for query, kept in zip(batch, sources, strict=True):
            rest = list(query.prompt[self._length(kept) :])
            prompts.append(f"{kept.text} + {rest}" if kept else str(rest))
        self.program.run(f"prompts = [{', '.join(prompts)}]")
        return [self._length(kept) for kept in sources]

    def _keep(self, cache: str, text: str) -> None:
        number = next(self._numbers)
        kept = Kept(f"cache{number}", f"text{number}")
        self.program.run(f"{kept.cache}, {kept.text} = {cache}, {text}")
        self._kept = [*self._kept, kept][-_MOST_KEPT:]

    def _is_accepted(self, line: str) -> bool:
        """Run it, unless the library says in words that it does not do that."""
        try:
            self.program.run(line)
        except (ValueError, NotImplementedError, RuntimeError) as error:
            is_deliberate = (traceback.extract_tb(error.__traceback__)[-1].line or "").startswith("raise")
            if not (is_deliberate and _REFUSING.search(str(error))):
                raise
            self.program.take_back()
            self._counts["refusals"] += 1
            return False
        return True

    def reproducer(self, outcome: Outcome, title: str, folder: Path, model: AnyModel, draft: AnyModel | None) -> str:
        """Make the calls of a case again, and write them down beside the models."""
        dialect = self.program.dialect
        for name, each in {"model": model, "draft": draft}.items():
            if each and not (folder / name).exists():
                dialect.save(each, folder / name)
        failure = outcome.failure
        self.tolerance = (failure and failure.allowed) or 1e-3
        client = Client(self)
        with contextlib.closing(self):
            try:
                for op in (step.op for step in outcome.sent):
                    getattr(client, op.name)(**op.to_json())
                if failure and failure.pos and failure.request and not failure.oracle:  # it was its own judge
                    client.request("", client.answers[failure.request].text()[: failure.pos], cache=False)
                    client.wait()
            except Exception as error:
                if error is not self.program.raised:
                    raise
        write_text(folder / "reproduce.py", self.program.text(title, has_draft=draft is not None))
        return "python reproduce.py"
