"""A Python program that runs as it is written. Its lines hold only fixed text and numbers."""

import functools
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from kvcheck.models.protocol import AnyModel


@dataclass(frozen=True)
class Dialect:
    """The fixed text of one library's programs."""

    imports: Mapping[str, str]
    """The statement that defines each name. A program has those that it uses."""
    load: str
    """Sets `model`, from the path `folder`."""
    cacheless: str
    """The logits for `tokens`, computed without a cache."""
    to_numpy: str
    """Turns the library's array, written `{}`, into NumPy's."""
    adapt: Callable[[Path], None] = lambda folder: None
    """Changes a Hugging Face folder into one that the library reads."""
    definitions: Mapping[str, str] = field(default_factory=dict)
    """Functions and classes, by name. A program has those that it uses."""

    def save(self, model: AnyModel, folder: Path) -> None:
        model.save(folder)
        self.adapt(folder)


_CHECK = '''\
def check(logits, tokens):
    """The logits must be the last rows of a single pass over all the tokens."""
    got, wanted = {got}, {wanted}[-len(logits) :]
    error = np.max(np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))
    assert error <= {tolerance:.2g}, f"the logits are off by {{error:.2g}} (relative L2 distance)"
'''
_MAIN = """\
if __name__ == "__main__":
    test_the_fault()
    print("no fault shows")
"""


class Program:
    def __init__(self, dialect: Dialect, **variables: Any) -> None:
        self.raised: Exception | None = None
        """What the library raised, if it did."""
        self.dialect = dialect
        self._lines: list[str] = []
        self._checks: list[int] = []
        self._variables = variables
        self._missing = {**dialect.imports, **dialect.definitions}

    def __getitem__(self, name: str) -> Any:
        return self._variables[name]

    def run(self, line: str) -> None:
        self._lines.append(line)
        self._execute(line)

    def ask(self, expression: str, **variables: Any) -> Any:
        """Evaluate something that changes nothing. It is written down only if it raises."""
        self._variables.update(variables)
        self.run(f"answer = {expression}")
        self._lines.pop()
        return self["answer"]

    def take_back(self) -> None:
        """Strike out the last line, which has raised and changed nothing."""
        self._lines.pop()
        self.raised = None

    def array(self, expression: str, **variables: Any) -> Any:
        return self.ask(self.dialect.to_numpy.format(expression), **variables)

    def expect(self, line: str) -> None:
        """Write down a check without running it: here the oracle judges."""
        self._checks.append(len(self._lines))
        self._lines.append(line)

    def forget_checks(self) -> None:
        self._lines = [line for i, line in enumerate(self._lines) if i not in self._checks]
        self._checks.clear()

    def text(self, title: str, tolerance: float = 0.0, *, has_draft: bool = False) -> str:
        """It runs as a script, and under pytest."""
        dialect = self.dialect
        parts = [f'folder = Path(__file__).parent / "model"\n{dialect.load}\n']
        if has_draft:
            parts[0] = f'folder = Path(__file__).parent / "draft"\n{dialect.load}\ndraft = model\n\n{parts[0]}'
        if any(line.startswith("check(") for line in self._lines):
            got, wanted = map(dialect.to_numpy.format, ("logits", dialect.cacheless))
            parts.append(_CHECK.format(got=got, wanted=wanted, tolerance=tolerance))
        parts.append("def test_the_fault():\n" + textwrap.indent("\n".join(self._lines or ["pass"]), "    ") + "\n")
        for name in reversed([*dialect.definitions]):  # one may use those before it
            if name in _used(dialect.definitions, "".join(parts)):
                parts.insert(1, dialect.definitions[name])
        body = "\n\n".join([*parts, _MAIN])
        imports = {"Path": "from pathlib import Path", **dialect.imports}
        return "\n".join([f'"""{title}"""', "", *_merged([imports[name] for name in _used(imports, body)]), "", body])

    def _execute(self, line: str) -> None:
        for name in _used(self._missing, line):
            if statement := self._missing.pop(name, None):  # a definition may have brought it in
                self._execute(statement)
        code = _compiled(line)
        try:
            exec(code, self._variables)
        except Exception as error:
            below = error.__traceback__ and error.__traceback__.tb_next
            own_mistake = isinstance(error, NameError | AttributeError | TypeError) and not (below and below.tb_next)
            self.raised = None if own_mistake else error
            raise


def _merged(statements: Sequence[str]) -> list[str]:
    """With one line for each module."""
    names: dict[str, list[str]] = {}
    for statement in sorted(statements, key=lambda statement: (statement.startswith("from"), statement)):
        source, _, name = statement.rpartition(" ")
        names.setdefault(source if source.startswith("from") else statement, []).append(name)
    return [f"{key} {', '.join(each)}" if key.startswith("from") else key for key, each in names.items()]


def _used(names: Mapping[str, str], text: str) -> Sequence[str]:
    return sorted(names.keys() & set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", text)))


@functools.lru_cache(maxsize=256)
def _compiled(line: str) -> CodeType:
    return compile(line, "<program>", "exec")
