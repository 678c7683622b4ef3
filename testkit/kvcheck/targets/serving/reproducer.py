"""A program that shows a failure with the server alone: the adapter's own text, and then the case as calls."""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from kvcheck.cases.outcome import Kind, Outcome, Status
from kvcheck.cases.requests import Abort, Request, ServingOp, in_turn
from kvcheck.targets.serving import client, streams

_ATTEMPTS = 30
_LOGPROBS = """\
answer = client.answers[{id!r}]
for index, tokens in enumerate(answer.completions):
    for i, token in enumerate(tokens):
        wanted = uncached(answer.text(index)[: len(answer.query.prompt) + i])
        got = token.top or [token.logprob] * (token.logprob is not None)
        error = max((abs(one - other) for one, other in zip(got, wanted)), default=0)
        assert error <= {allowed:.2g}, f"token {{i + 1}} has the logprobs {{got}}, and without a cache {{wanted}}"
"""
_CHECKS = {
    Kind.WRONG_LOGITS: _LOGPROBS,
    Kind.WRONG_REFUSAL: "assert not client.answers[{id!r}].refusal, client.answers[{id!r}].refusal",
    Kind.WRONG_SHAPE: "answer = client.answers[{id!r}]\n"
    "assert all(len(tokens) == answer.query.max_tokens for tokens in answer.completions), answer.completions",
    Kind.WRONG_REUSE: "assert client.answers[{id!r}].reused <= {allowed}, client.answers[{id!r}].reused",
}
_UNCACHED = """\
def uncached(text):
    with contextlib.closing({start}) as server:
        client = Client(server)
        client.request("", {seen}, cache=False)
        client.wait()
        return client.answers[""].completions[0][0].top
"""


@dataclass(frozen=True)
class Script:
    title: str
    modules: Sequence[ModuleType]
    """The adapter. They may import nothing of kvcheck's but the client and each other."""
    setup: str
    """Statements. They define `uncached(text)`, which gives the highest logprobs."""
    start: str
    """An expression that starts the server."""

    def write(self, outcome: Outcome, folder: Path) -> str:
        failure = outcome.failure
        assert failure is not None
        sent = tuple(step.op for step in outcome.sent if step.status is not Status.REFUSED)
        calls = [op.call() for op in sent if isinstance(op, ServingOp)]
        check = _CHECKS.get(failure.kind, "").format(id=failure.request, allowed=failure.allowed)
        body = textwrap.indent("\n".join(("client = Client(server)", *calls)), "    ")
        attempt = f"with contextlib.closing({self.start}) as server:\n{body}\n{check}"
        may_race = any(isinstance(op, Abort) or (isinstance(op, Request) and op.n > 1) for op in sent)
        if streams in self.modules and (may_race or in_turn(sent) != sent):
            attempt = f"for _ in range({_ATTEMPTS}):  # the requests race\n{textwrap.indent(attempt, '    ')}"
        test = f"def test_the_fault():\n{textwrap.indent(attempt.rstrip(), '    ')}"
        head = f'"""{self.title} Run by Python or pytest, it fails if the fault shows. The requests are at the end."""'
        parts = (head, "import contextlib", *map(_quoted, (client, *self.modules)), self.setup.strip())
        program = "\n\n\n".join((*parts, test, 'if __name__ == "__main__":\n    test_the_fault()\n'))
        (folder / "reproduce.py").write_text(program, encoding="utf-8")
        return "python reproduce.py"


def asked_of(start: str, seen: str = "text") -> str:
    """Defines `uncached` as a request to this server."""
    return _UNCACHED.format(start=start, seen=seen)


def _quoted(module: ModuleType) -> str:
    lines = inspect.getsource(module).splitlines()
    for node in reversed(ast.parse("\n".join(lines)).body):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("kvcheck"):
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines)
