"""A llama-server process, on a loopback port of its own choice."""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvcheck.targets.serving.client import N_TOP, Declined, Died, Query, Token, Update
from kvcheck.targets.serving.streams import ASCII_ONLY, Streams, listed_token

_LOGGED = {
    "evictions": r"purging slot|removing oldest entry|erasing old context checkpoint|saving prompt with length",
    "restores": r"restored context checkpoint|found better prompt",
}


class LlamaServer:
    def __init__(
        self, program: str, model: str, flags: str, patience: float, ascii_only: bool, cwd: Path | None = None
    ) -> None:
        self._fixed = {"n_probs": N_TOP, "ignore_eos": True, "stream": True, **(ASCII_ONLY if ascii_only else {})}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._counts: Counter[str] = Counter()
        own = ["--host", "127.0.0.1", "--port", "0", "--offline", "--slot-save-path", self._folder.name]
        command = [program, "--model", model, *flags.split(), *own]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, cwd=cwd, stdout=log, stderr=log, env=environment)
        # However this process ends, its pipes close, and then the shell ends the server.
        self._guard = subprocess.Popen(["sh", "-c", f"read _; kill -9 {self._process.pid}"], stdin=subprocess.PIPE)
        try:
            self.url = self._await_url(patience)
        except BaseException:
            self.close()
            raise
        self._streams = Streams(self.url, self._parse, patience)

    def send(self, query: Query) -> None:
        body = {
            "prompt": query.prompt,
            "n_predict": query.max_tokens,
            "n_cmpl": query.n,
            "id_slot": -1 if query.slot is None else query.slot,
            "cache_prompt": query.cache,
            **({"temperature": 0} if query.seed is None else {"temperature": 1, "seed": query.seed}),
        }
        with self._watched():
            self._streams.open(query.id, "/completion", body | self._fixed, query.n)

    def step(self) -> list[Update]:
        with self._watched():
            return self._streams.step()

    def abort(self, id: str) -> None:
        self._streams.abort(id)

    def save_slot(self, slot: int, file: int) -> None:
        self._act(slot, "save", file)

    def restore_slot(self, slot: int, file: int) -> None:
        self._act(slot, "restore", file)
        self._counts["restores"] += 1

    def erase_slot(self, slot: int) -> None:
        self._act(slot, "erase", 0)

    def counts(self) -> Mapping[str, int]:
        log = self._read_log()
        return self._counts + Counter({event: len(re.findall(words, log)) for event, words in _LOGGED.items()})

    def close(self) -> None:
        for process in (self._process, self._guard):
            with process:
                process.kill()
        self._folder.cleanup()

    def _parse(self, id: str, event: Any) -> Iterator[Update]:
        if event.get("stop"):
            timings = event["timings"]
            self._counts["rejected drafts"] += timings.get("draft_n", 0) - timings.get("draft_n_accepted", 0)
            yield Update(id, reused=timings["cache_n"])
        else:  # older builds give no logprobs for an accepted draft
            tokens = [listed_token(entry) for entry in event.get("completion_probabilities", ())]
            yield Update(id, tokens or [Token(token) for token in event["tokens"]], event["index"])

    def _act(self, slot: int, action: str, file: int) -> None:
        with self._watched():
            status, text = self._streams.call(f"/slots/{slot}?action={action}", {"filename": f"{file}.bin"})
        if status != 200:
            raise Declined(text)

    def _await_url(self, patience: float) -> str:
        deadline = time.monotonic() + patience
        while not (found := re.search(r"listening on (http://\S+)\n", self._read_log())):
            if self._process.poll() is not None:
                raise self._death()
            if time.monotonic() > deadline:
                raise Died(f"llama-server was not listening after {patience:g} s", self._read_log())
            time.sleep(0.003)
        return found[1]

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """A broken connection is reported as the server's death, if it was that."""
        try:
            yield
        except (OSError, http.client.HTTPException):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
                raise self._death() from None
            raise

    def _death(self) -> Died:
        status, log = self._process.returncode, self._read_log()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        last_words = re.findall(r"\w+\.cpp:\d+: (.*)|what\(\): +(.*)", log)
        return Died(f"llama-server {how}" + "".join(f": {''.join(words)}" for words in last_words[-1:]), log)

    def _read_log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")


def after_shifts(text: tuple[int, ...], n_ctx: int) -> tuple[int, ...]:
    """What a context shift leaves: whenever the slot is full, it drops the older half."""
    while len(text) >= n_ctx:
        text = text[(n_ctx - 1) // 2 :]
    return text
