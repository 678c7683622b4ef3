"""A program that shows a failure with the server alone: the adapter's own text, and then the case as calls."""

import ast
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from kvcheck import api_key
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.cases.requests import ServingOp, may_race
from kvcheck.cases.text_files import write_text
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.ext import endpoint, launcher, letters, pictures, routes, streams, twin
from kvcheck.protocols import client, fingerprints
from kvcheck.registry.entry_points import is_built_in

_QUOTABLE = (api_key, client, streams, launcher, routes, endpoint, fingerprints, letters, pictures, twin)
"""Each needs only Python, and those before it."""
_ATTEMPTS = 30
_UNCACHED = """\
def first_logprobs(server, text, like):
    with contextlib.closing(server):
        client = Client(server)
        client.request("", text, cache=False, adapter=like.adapter, images=like.images)
        client.wait()
        return client.answers[""].completions[0][0].top


def uncached(text, like):
    return {}"""

_AGAINST_ALL_LOGPROBS = """\
answer = client.answers[{failure.request!r}]
for index, tokens in enumerate(answer.completions):
    for i, token in enumerate(tokens):
        text = answer.text(index)[: len(answer.query.prompt) + i]
        wanted = {all_logprobs}[token.id]
        error = abs(token.logprob - wanted)
        assert error <= {failure.allowed:.2g}, f"token {{i + 1}} has logprob {{token.logprob}}, and not {{wanted}}"
"""


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    title: str
    start: str
    """An expression that starts the server. It may use `kvcheck.ext`'s classes for servers, by their bare names."""
    modules: Sequence[ModuleType] = ()
    """The adapter's own, which are quoted whole. Of kvcheck they may import only those classes."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to set before the engine is imported."""
    setup: str = ""
    """Statements that come first."""
    uncached: str = ""
    """An expression for the highest logprobs after `text`, under the adapter and images of the query `like`.

    By default, a fresh server is asked."""
    all_logprobs: str = ""
    """In its place, for a server that samples but lists no others: an expression for each token's, after `text`."""
    has_threads: bool = False
    """Whether it runs by itself in this process, so that its requests may race as they do over HTTP."""

    def write(self, outcome: Outcome, folder: Path) -> str:
        """Returns the command to run there."""
        failure = outcome.failure
        assert failure is not None
        is_by_token = self.all_logprobs and failure.kind is WRONG_LOGITS
        template = _AGAINST_ALL_LOGPROBS if is_by_token else failure.kind.assertion
        assertion = template.format(failure=failure, all_logprobs=self.all_logprobs)
        modules = self._needed(assertion)
        runs_by_itself = self.has_threads or streams in modules
        parts = [
            repr(f"{self.title} Run by Python or pytest, it fails if the fault shows. The requests are at the end."),
            "import contextlib",
            f"import os\n\nos.environ.update({dict(self.environment)})" if self.environment else "",
            *(self._quoted(module) for module in modules),
            self.setup.strip(),
            _UNCACHED.format(self.uncached or f"first_logprobs({self.start}, text, like)")
            if "uncached" in assertion
            else "",
            f"def test_the_fault():\n{_indented(self._attempts(outcome, assertion, runs_by_itself=runs_by_itself))}",
            'if __name__ == "__main__":\n    test_the_fault()\n',
        ]
        write_text(folder / "reproduce.py", "\n\n\n".join(filter(None, parts)))
        return "python reproduce.py"

    def _attempts(self, outcome: Outcome, assertion: str, *, runs_by_itself: bool) -> str:
        sent = tuple(step.op for step in outcome.sent if step.status is not Status.REFUSED)
        calls = "\n".join(("client = Client(server)", *(op.call() for op in sent if isinstance(op, ServingOp))))
        attempt = f"with contextlib.closing({self.start}) as server:\n{_indented(calls)}\n{assertion}"
        return attempts(attempt, sent) if runs_by_itself else attempt

    def _needed(self, assertion: str) -> list[ModuleType]:
        """The adapter's modules, after those of kvcheck's that they or the expressions use."""
        needed = list(self.modules)
        names = {"Client", *re.findall(r"\w+", f"{self.start} {self.setup} {self.uncached} {assertion}")}
        for module in reversed(_QUOTABLE):
            names.update(alias.name for each in needed for node in self._own_imports(each) for alias in node.names)
            if any(getattr(vars(module).get(name), "__module__", None) == module.__name__ for name in names):
                needed.insert(0, module)
        return needed

    def _own_imports(self, module: ModuleType) -> list[ast.ImportFrom]:
        """Those that a program in one file does without."""
        quoted = {each.__name__ for each in self.modules}
        imports = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.ImportFrom)]
        return [node for node in imports if node.level or node.module in quoted or is_built_in(node.module or "")]

    def _quoted(self, module: ModuleType) -> str:
        lines = inspect.getsource(module).splitlines()
        for node in reversed(self._own_imports(module)):
            del lines[node.lineno - 1 : node.end_lineno]
        return "\n".join(lines)


def attempts(attempt: str, sent: Sequence[Operation]) -> str:
    """The statements in a loop, if the requests may race in a server that runs by itself."""
    if may_race(sent):
        return f"for _ in range({_ATTEMPTS}):  # the requests race\n{_indented(attempt)}"
    return attempt


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip(), "    ")
