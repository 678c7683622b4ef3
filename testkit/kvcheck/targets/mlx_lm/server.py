"""mlx-lm's server without its HTTP layer: its own generation loop and prompt cache, run a step at a time."""

import queue
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models.cache import make_prompt_cache

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP, Letters, between_images, image_part
from kvcheck.targets.mlx_lm.provider import PATCH, Provider, letters_for, model_at


class _Gate(queue.Queue[Any]):
    """The server's queue of requests. Whenever the server finds it empty, it is held until the next step."""

    def __init__(self) -> None:
        super().__init__()
        self.is_closed = False
        self.resumed, self.paused = threading.Semaphore(0), threading.Semaphore(0)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self.empty():
            self.paused.release()
            self.resumed.acquire()
        if self.is_closed:
            raise SystemExit  # sooner than by the loop's own end, which collects garbage
        return super().get(block=False)


class _Generator(server.ResponseGenerator):  # type: ignore[misc]
    """Its thread runs only during `advance`, so that a case does the same every time."""

    requests = property(lambda self: self._gate, lambda self, its_own: None)

    def __init__(self, provider: Any, cache: Any) -> None:
        self.error: Exception | None = None
        self._gate = _Gate()
        super().__init__(provider, cache)
        self._gate.paused.acquire()
        self._time_budget = [None]  # one step of the batch between two looks at the queue

    def advance(self) -> None:
        if self.error is None:
            self._gate.resumed.release()
            self._gate.paused.acquire()

    def end(self) -> None:
        self._gate.is_closed = True
        self._gate.resumed.release()
        self.join()

    def _generate(self) -> None:
        """There is no other way to learn why the thread has died."""
        try:
            super()._generate()
        except Exception as error:  # the server logs it, and serves nothing more
            self.error = error
        except SystemExit:
            pass
        finally:
            self._gate.paused.release()


class MlxServer:
    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        """Each adapter is a folder within this one."""
        self._folder, self._options, self._letters = folder, options, letters_for(options)
        self._model = str(folder / "model") if options["names_model"] else "default_model"
        self._cache = server.LRUPromptCache(options["prompt_cache_size"])
        self._cache._lru.pop = self._counting(self._cache._lru.pop)
        self._generator = _Generator(Provider(folder, options), self._cache)
        self._counts: Counter[str] = Counter()
        self._replies: dict[str, queue.Queue[Any]] = {}
        self._contexts: dict[str, Any] = {}
        self._aborted: set[str] = set()

    def send(self, query: Query) -> None:
        arguments = server.GenerationArguments(
            model=server.ModelDescription(self._model, "default_model", _adapter_in(self._folder, query)),
            sampling=server.SamplingArguments(float(query.seed is not None), 1.0, 40, 0.0, 0.0, 0.0),
            logits=server.LogitsProcessorArguments(None, 0.0, 20, 0.0, 20, 0.0, 20),
            stop_words=[],
            max_tokens=query.max_tokens,
            num_draft_tokens=self._options["n_draft"],
            logprobs=True,
            top_logprobs=N_TOP,
            seed=query.seed,
            chat_template_kwargs=None,
        )
        self._replies[query.id] = queue.Queue()
        if query.images or self._options["n_system"]:
            messages = _messages(query, self._options["n_system"], self._letters)
            request = server.CompletionRequest("chat", "", messages, None, None)
        else:
            request = server.CompletionRequest("text", self._letters.spell(query.prompt), [], None, None)
        self._generator.requests.put((self._replies[query.id], request, arguments))

    def step(self) -> Iterator[Update]:
        self._generator.advance()
        if self._generator.error is not None:
            raise self._generator.error
        for id, replies in self._replies.items():
            while not replies.empty():
                yield from self._updates(id, replies.get())
        for id in self._aborted & self._contexts.keys():
            self._contexts[id].stop()

    def abort(self, id: str) -> None:
        self._aborted.add(id)
        if id in self._contexts:
            self._contexts[id].stop()

    def counts(self) -> Mapping[str, int]:
        return self._counts

    def close(self) -> None:
        self._generator.end()

    def _updates(self, id: str, reply: Any) -> Iterator[Update]:
        if isinstance(reply, server.GenerationContext):
            self._contexts[id] = reply
        elif isinstance(reply, server.Response):
            top = sorted((each["logprob"] for each in reply.top_tokens), reverse=True)
            yield Update(id, [Token(reply.token, reply.logprob, tuple(top))])
        elif isinstance(reply, Exception):
            yield Update(id, refusal=f"{type(reply).__name__}: {reply}")
        elif reply is None:
            yield Update(id, reused=self._contexts[id].prompt_cache_count, ended=True)

    def _counting(self, evict: Any) -> Any:
        def counted() -> Any:
            self._counts["evictions"] += 1
            return evict()

        return counted


def _messages(query: Query, n_system: int, letters: Letters) -> list[dict[str, Any]]:
    """The first tokens are a system message, as far as they are text and leave the user some.

    Two of an image's tokens are the marks round it.
    """
    first, *others = between_images(query)
    n_system = min(n_system, len(first), len(query.prompt) - 1)
    parts = [_text_part(letters.spell(first[n_system:]))]
    for (_, length, picture), text in zip(query.images, others, strict=True):
        parts += [image_part(picture, PATCH * (length - 2), PATCH), _text_part(letters.spell(text))]
    system = [{"role": "system", "content": letters.spell(first[:n_system])}] if n_system else []
    return [*system, {"role": "user", "content": parts}]


def _text_part(text: str) -> dict[str, object]:
    return {"type": "text", "text": text}


def _adapter_in(folder: Path, query: Query) -> str | None:
    return str(folder / query.adapter) if query.adapter else None


def cacheless(folder: Path, text: tuple[int, ...], like: Query) -> list[float]:
    """The highest logprobs after one pass over the text. Some models share keys between layers through a cache."""
    model = model_at(str(folder / "model"), _adapter_in(folder, like))
    row = model(mx.array([text]), cache=make_prompt_cache(model))[0, -1]
    return sorted((row - mx.logsumexp(row)).tolist(), reverse=True)[:N_TOP]
