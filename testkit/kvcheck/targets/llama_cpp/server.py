"""A llama-server process, and its own dialect of requests."""

import json
import os
import re
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvcheck import Declined, Query, Token, Update
from kvcheck.ext import ASCII_ONLY, N_TOP, Launched, Streams, listed_token
from kvcheck.targets.llama_cpp.server_prompts import messages_of, with_images

_LOGGED = {
    "evictions": r"purging slot|removing oldest entry|erasing old context checkpoint|saving prompt with length",
    "restores": r"restored context checkpoint|found better prompt",
}


class LlamaServer:
    def __init__(
        self,
        program: str,
        model: str,
        flags: str,
        *,
        ascii_only: bool,
        adapters: Mapping[str, tuple[int, float]] | None = None,
        chats: bool = False,
        cwd: Path | None = None,
    ) -> None:
        """`program` is a command, as a shell would split it. `adapters` has the id and the scale of each."""
        self._adapters, self._chats = adapters or {}, chats
        self._answered: list[Update] = []
        self._fixed = fixed_fields(ascii_only=ascii_only)
        self._folder = tempfile.TemporaryDirectory()
        self._counts: Counter[str] = Counter()
        self._finished: set[str] = set()
        own = ["--host", "127.0.0.1", "--port", "0", "--offline", "--slot-save-path", self._folder.name]
        self._process = Launched(
            [*shlex.split(program), "--model", model, *flags.split(), *own],
            cwd=cwd,
            environment={name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")},
            listening=r"listening on (http://\S+)\s",
            last_words=r"(?:\w+\.cpp:\d+: |what\(\): +)(.*)",
            name="llama-server",
        )
        self.url = self._process.url
        self._streams = Streams(self.url, self._parse)

    def send(self, query: Query) -> None:
        body = fields_of(query) | self._fixed
        if self._adapters:
            chosen = dict([self._adapters[query.adapter]] if query.adapter else [])
            body["lora"] = [{"id": id, "scale": chosen.get(id, 0)} for id in sorted(dict(self._adapters.values()))]
        if self._chats and query.n == 1 and not query.images and (messages := messages_of(query.prompt)):
            self._chat(query, body | {"messages": messages, "stream": False, "logprobs": True, "top_logprobs": N_TOP})
            return
        marker = query.images and self.call("/props").get("media_marker", "<__media__>")
        body["prompt"] = with_images(query, marker) if marker else query.prompt
        with self._process.watched():
            self._streams.open(query.id, "/completion", body, query.n)

    def _chat(self, query: Query, body: dict[str, Any]) -> None:
        """Not as a stream, which leaves out the tokens that add no text."""
        reply = self.call("/v1/chat/completions", body)
        if "error" in reply:
            self._answered.append(Update(query.id, refusal=str(reply["error"])))
        else:
            # For an accepted draft, older builds list no others, and make up a logprob of 0.
            entries = reply["choices"][0]["logprobs"]["content"]
            tokens = [listed_token(each) if each["top_logprobs"] else Token(each["id"]) for each in entries]
            reused = reply["usage"]["prompt_tokens"] - reply["timings"]["prompt_n"]
            self._answered.append(Update(query.id, tokens, reused=reused, ended=True))

    def step(self) -> list[Update]:
        if self._answered:
            return [self._answered.pop(0)]
        with self._process.watched():
            return [self._with_refusal(update) for update in self._streams.step()]

    def abort(self, id: str) -> None:
        self._streams.abort(id)

    def save_slot(self, slot: int, file: int) -> None:
        self._act(slot, "save", file)

    def restore_slot(self, slot: int, file: int) -> None:
        self._act(slot, "restore", file)
        self._counts["restores"] += 1

    def erase_slot(self, slot: int) -> None:
        self._act(slot, "erase", 0)

    def call(self, path: str, body: Any = None) -> Any:
        with self._process.watched():
            return json.loads(self._streams.call(path, body)[1])

    def log(self) -> str:
        return self._process.log()

    def counts(self) -> Mapping[str, int]:
        log = self.log()
        return self._counts + Counter({event: len(re.findall(words, log)) for event, words in _LOGGED.items()})

    def close(self) -> None:
        self._process.close()
        self._folder.cleanup()

    def _parse(self, id: str, event: Any) -> Iterator[Update]:
        if event.get("stop"):
            self._finished.add(id)
            timings = event["timings"]
            self._counts["rejected drafts"] += timings.get("draft_n", 0) - timings.get("draft_n_accepted", 0)
            if "cache_n" in timings:
                yield Update(id, reused=timings["cache_n"], computed=timings["prompt_n"])
            else:  # older builds say only what they computed
                yield Update(id, reused=event["tokens_evaluated"] - timings["prompt_n"])
        else:  # older builds give no logprobs for an accepted draft
            tokens = [listed_token(entry) for entry in event.get("completion_probabilities", ())]
            yield Update(id, tokens or [Token(token) for token in event["tokens"]], event["index"])

    def _with_refusal(self, update: Update) -> Update:
        """Older builds send an error in a field of their own, which is no part of an event's data."""
        is_cut_off = update.ended and update.id not in self._finished
        return Update(update.id, refusal="the stream ended without a result") if is_cut_off else update

    def _act(self, slot: int, action: str, file: int) -> None:
        with self._process.watched():
            status, text = self._streams.call(f"/slots/{slot}?action={action}", {"filename": f"{file}.bin"})
        if status != 200:
            raise Declined(text)


def fields_of(query: Query) -> dict[str, Any]:
    return {
        "n_predict": query.max_tokens,
        "n_cmpl": query.n,
        "id_slot": -1 if query.slot is None else query.slot,
        "cache_prompt": query.cache,
        **({"temperature": 0} if query.seed is None else {"temperature": 1, "seed": query.seed}),
    }


def fixed_fields(*, ascii_only: bool) -> dict[str, Any]:
    return {"n_probs": N_TOP, "stream": True, **(ASCII_ONLY if ascii_only else {"ignore_eos": True})}


def after_shifts(text: tuple[int, ...], n_ctx: int) -> tuple[int, ...]:
    """What a context shift leaves: whenever the slot is full, it drops the older half."""
    while len(text) >= n_ctx:
        text = text[(n_ctx - 1) // 2 :]
    return text
