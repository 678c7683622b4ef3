"""A server's process, on a loopback port of its own choice. It needs a POSIX shell."""

import contextlib
import http.client
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kvcheck.protocols.client import PATIENCE, Died


class Launched:
    """Starts a command, and waits until its output gives the `url`. Servers take port 0 to mean any free one."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        cwd: Path | str | None = None,
        environment: Mapping[str, str] | None = None,
        listening: str = r"(http://[\w.]+:\d+)\D",
        last_words: str = r"(?m)^(\w*(?:Error|Exception)\b.*)",
        name: str = "",
    ) -> None:
        """The patterns find, in its log, the address and the cause of a death. `name` is for messages."""
        self._name, self._last_words = name or Path(command[0]).name, last_words
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, cwd=cwd, stdout=log, stderr=log, env=environment)
        self.pid = self._process.pid
        # However this process ends, its pipes close, and then the shell ends the server.
        self._guard = subprocess.Popen(["sh", "-c", f"read _; kill -9 {self.pid}"], stdin=subprocess.PIPE)
        try:
            self.url = self._await_url(listening, PATIENCE.get())
        except BaseException:
            self.close()
            raise

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A broken connection is reported as the server's death, if it was that."""
        try:
            yield
        except (OSError, http.client.HTTPException):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
                raise self._death() from None
            raise

    def close(self) -> None:
        for process in (self._process, self._guard):
            with process:
                process.kill()
        self._folder.cleanup()

    def _await_url(self, listening: str, patience: float) -> str:
        deadline = time.monotonic() + patience
        while True:
            if found := re.search(listening, self.log()):
                return found[1]
            if self._process.poll() is not None:
                raise self._death()
            if time.monotonic() > deadline:
                raise Died(f"{self._name} was not listening after {patience:g} s", self.log())
            time.sleep(0.003)

    def _death(self) -> Died:
        status, log = self._process.returncode, self.log()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return Died(": ".join((f"{self._name} {how}", *re.findall(self._last_words, log)[-1:])), log)
