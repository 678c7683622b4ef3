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
from kvcheck.cases.text_files import write_text
from kvcheck.errors import Unsupported, UsageError, summary
from kvcheck.ext.scripted.program import Dialect, Program
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.contract import judge
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import tolerance
from kvcheck.protocols.driver import Driver
from kvcheck.protocols.memory import Capabilities
from kvengine import ModelError, Refused
from kvengine.ext import unknown

MOST_MODELS = 32


class PythonLibrary:
    """What the targets of one library have in common, whatever their level."""

    model_format = "hf"
    distribution: ClassVar[str]
    install: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    """Those that it needs."""
    lazy_modules: ClassVar[tuple[str, ...]] = ()
    """Its own, which it imports only as a model is loaded."""

    def __init__(self, backend: str = "cpu") -> None:
        if missing := [module for module in self.modules if importlib.util.find_spec(module) is None]:
            raise UsageError(f"{missing[0]} is not installed. To get it: {self.install}")
        self.backend = backend.lower()
        self.version = importlib.metadata.version(self.distribution)

    def _import(self) -> None:
        """Before anything else, so that a broken installation cannot pass for a finding."""
        for module in (*self.modules, *self.lazy_modules):
            try:
                importlib.import_module(module)
            except Exception as error:
                raise UsageError(f"{module} is installed, but cannot be imported: {summary(error)}") from None

    def _title(self) -> str:
        return f"Written for {self.distribution} {self.version}. It ends in an error if the fault shows."


class ScriptedTarget(PythonLibrary, abc.ABC):
    name: str
    caches: ClassVar[tuple[str, ...]]
    """The values of the option `cache`."""

    @abc.abstractmethod
    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities: ...

    @abc.abstractmethod
    def open(self, model: AnyModel, options: ContextOptions) -> Any: ...

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        model = case.build_model()
        capabilities = self.capabilities(model, case.memory_options)
        session = self.open(model, case.memory_options)
        program, driver = session.program, Driver(session, capabilities)
        history = History.empty(model, case.memory_options)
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
        write_text(folder / "reproduce.py", program.text(self._title(), allowed))
        return "python reproduce.py"

    def _check_cache(self, options: ContextOptions) -> None:
        if options.cache not in self.caches:
            raise UsageError(unknown(f"{self.name} cache", options.cache, self.caches))


def load(dialect: Dialect, model: AnyModel) -> Any:
    """The library's own model object. The dialect must read the weights in, since their folder is deleted."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        try:
            dialect.save(model, folder)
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
