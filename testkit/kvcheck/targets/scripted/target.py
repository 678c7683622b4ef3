"""Loading a model into a Python library, and writing down a session's program."""

import abc
import contextlib
import importlib.metadata
import importlib.util
import tempfile
from pathlib import Path
from typing import Any, ClassVar

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.outcome import Outcome
from kvcheck.errors import Unsupported, UsageError
from kvcheck.models.catalogue import AnyModel
from kvcheck.oracle.contract import judge
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import tolerance
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import Capabilities
from kvcheck.targets.scripted.program import Dialect, Program
from kvengine import ModelError, Refused
from kvengine.ext import unknown

MOST_MODELS = 32


class ScriptedTarget(abc.ABC):
    name: str
    model_format = "hf"
    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    caches: ClassVar[tuple[str, ...]]
    """The values of the option `cache`."""

    def __init__(self, backend: str = "cpu") -> None:
        if backend != "cpu":
            raise UsageError(f"{self.name} runs on the backend cpu, not {backend}")
        if missing := [module for module in self.modules if importlib.util.find_spec(module) is None]:
            raise UsageError(f"{missing[0]} is not installed. In a clone of kvcheck: pip install '.[{self.extra}]'")
        self.version = importlib.metadata.version(self.name)

    @abc.abstractmethod
    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities: ...

    @abc.abstractmethod
    def open(self, model: AnyModel, options: ContextOptions) -> Any: ...

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model = case.build_model()
        capabilities = self.capabilities(model, case.context)
        session = self.open(model, case.context)
        program, driver = session.program, Driver(session, capabilities)
        history = History.empty(model, case.context)
        try:
            for op in (step.op for step in outcome.sent):
                program.forget_checks()  # the earlier ones passed
                with contextlib.suppress(Refused):
                    driver.send(history, op)
                    history = judge(history, op).after
        except Exception as error:
            if error is not program.raised:
                raise
        finally:
            driver.close()
        allowed = outcome.failure.allowed if outcome.failure else 0
        allowed = allowed or max(tolerance(history, sequence, capabilities.arithmetic) for sequence in history.seqs)
        if not (folder / "model").exists():
            folder.mkdir(parents=True, exist_ok=True)
            program.dialect.save(model, folder / "model")
        title = f"Written for {self.name} {self.version}. It ends in an error if the fault shows."
        (folder / "reproduce.py").write_text(program.text(title, allowed))
        return "python reproduce.py"

    def _import(self) -> None:
        """Before anything else, so that a broken installation cannot pass for a finding."""
        for module in self.modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise UsageError(f"{module} is installed, but cannot be imported: {summary(error)}") from None

    def _check_cache(self, options: ContextOptions) -> None:
        if options.cache not in self.caches:
            raise UsageError(unknown(f"{self.name} cache", options.cache, self.caches))


def load(dialect: Dialect, model: AnyModel) -> Any:
    """The library's own model object. The dialect must read the weights in, since their folder is deleted."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            dialect.save(model, folder := Path(temporary, "model"))
        except ModelError as error:
            raise Unsupported(str(error)) from None
        program = Program(dialect, folder=folder)
        try:
            program.run(dialect.load)
        except MemoryError:
            raise
        except Exception as error:
            raise Unsupported(f"this {model.arch} does not load: {summary(error).replace(temporary, '')}") from None
    return program["model"]


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"
