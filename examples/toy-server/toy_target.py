"""The target that checks toy_server.py: `kvcheck run llama --target toy`."""

import hashlib
import sys
import tempfile
from pathlib import Path

from kvcheck import AnyModel, Case, Features, Outcome, Server
from kvcheck.ext import LaunchedEndpoint, Options, Reproducer, options_of

SERVER = Path(__file__).with_name("toy_server.py")


class ToyTarget:
    name = "toy"
    examples = 6

    def __init__(self, program: Path = SERVER) -> None:
        self.program = program.resolve()
        self.version = hashlib.sha256(program.read_bytes()).hexdigest()[:8]

    def options(self, model: AnyModel) -> dict[str, tuple[int, ...]]:
        return {"n_ctx": (64, 32)}

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(capacity=options["n_ctx"], fields=("cache",))

    def start(self, model: AnyModel, options: Options) -> Server:
        with tempfile.TemporaryDirectory() as folder:  # the server has read the model once it listens
            model.save(Path(folder, "model.gguf"))
            return LaunchedEndpoint(self._command(options), cwd=folder)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        case.build_model().save(folder / "model.gguf")
        start = f"LaunchedEndpoint({self._command(options_of(self, case))})"
        return Reproducer(title=f"Written for toy {self.version}.", start=start).write(outcome, folder)

    def _command(self, options: Options) -> list[str]:
        return [sys.executable, str(self.program), "model.gguf", str(options["n_ctx"])]
