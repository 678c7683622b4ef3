"""Continuous batching: each step admits requests, decodes one batch for all, and preempts if that does not fit."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP
from kvengine import Batch, Context, MemoryFull, Model
from kvengine.ext import HostArray

from .head import Head
from .prefixes import PrefixCache


@dataclass(frozen=True, kw_only=True)
class Settings:
    n_ctx: int
    n_seq_max: int
    """How many completions run at once."""
    n_ubatch: int
    n_batch: int
    """How many tokens of one prompt a step takes."""
    block_size: int
    checkpoint_every: int
    """A prompt enters the cache after every so many tokens, as well as at its end."""
    n_resident: int
    n_offloaded: int
    n_draft: int
    mtp: bool
    """Whether drafts come from a head on the model's own output, and not from a draft model."""
    end_of_turn: int | None
    """A chat also enters the cache after each of these tokens, so that a state can go back to any turn."""

    def checkpoints(self, query: Query) -> list[int]:
        turns = (n for n, token in enumerate(query.prompt, 1) if token == self.end_of_turn)
        return sorted({*range(self.checkpoint_every, query.length, self.checkpoint_every), *turns})


@dataclass(eq=False)
class Job:
    """One completion."""

    query: Query
    index: int
    tokens: list[int]
    checkpoints: list[int]
    seq: int = -1
    n_done: int = 0
    """How many of the tokens its sequence holds."""
    reused: int | None = None
    n_computed: int = 0
    """Of the prompt's tokens."""
    drafts: list[int] = field(default_factory=list)

    @property
    def n_left(self) -> int:
        return len(self.query.prompt) + self.query.max_tokens - len(self.tokens)

    def choose(self, logits: HostArray, position: int) -> int:
        """The noise depends on the position alone, so a draft model that is near the main one chooses alike."""
        if self.query.seed is not None:
            logits = logits + np.random.default_rng([self.query.seed, self.index, position]).gumbel(size=len(logits))
        return int(logits.argmax())


class Scheduler:
    def __init__(self, model: Model, draft_model: Model, settings: Settings) -> None:
        self._settings = s = settings
        n_seq = s.n_seq_max + s.n_resident + 1
        self._context = Context(model, n_ctx=s.n_ctx, n_seq_max=n_seq, n_ubatch=s.n_ubatch, n_rollback=s.n_draft)
        self._drafter = Context(draft_model, n_ctx=s.n_ctx, n_seq_max=1) if s.n_draft and not s.mtp else None
        self._head = Head(model) if s.mtp else None
        self._cache = PrefixCache(self._context, s.block_size, s.n_resident, s.n_offloaded)
        self._counts = self._cache.counts
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # the oldest first
        self._crowded = False  # after a preemption, nothing is admitted until a job ends
        self._refusals: list[Update] = []

    def send(self, query: Query) -> None:
        if len(query.prompt) + query.max_tokens > self._settings.n_ctx:
            self._refusals.append(Update(query.id, refusal="the request is longer than the context"))
        else:
            checkpoints = self._settings.checkpoints(query)
            self._waiting += (Job(query, index, list(query.prompt), checkpoints) for index in range(query.n))

    def abort(self, id: str) -> None:
        self._waiting = deque(job for job in self._waiting if job.query.id != id)
        for job in [job for job in self._running if job.query.id == id]:
            self._retire(job)

    def reset(self) -> None:
        self._cache.clear()

    def counts(self) -> Mapping[str, int]:
        return self._counts

    def close(self) -> None:
        self._running.clear()

    def step(self) -> Iterator[Update]:
        while self._refusals:
            yield self._refusals.pop()
        while self._waiting and not self._crowded and len(self._running) < self._settings.n_seq_max:
            self._admit(self._waiting.popleft())
        self._cache.transfer()
        chunks = {job: self._chunk(job) for job in self._running}
        logits = self._decode(chunks)
        for job, chunk in chunks.items():
            rows, logits = logits[: len(chunk)], logits[len(chunk) :]
            job.n_computed += max(min(len(chunk), len(job.query.prompt) - job.n_done), 0)
            job.n_done += len(chunk) - len(job.drafts)
            n_ahead = len(job.query.prompt) - job.n_done
            if n_ahead == 0 or (n_ahead > 0 and job.n_done in job.checkpoints):
                self._store(job)
            if job.n_done == len(job.tokens):
                yield self._sample(job, rows[-1 - len(job.drafts) :])

    def _admit(self, job: Job) -> None:
        job.seq = self._cache.take()
        job.n_done = self._cache.fetch(job.seq, job.tokens, job.query.salt) if job.query.cache else 0
        if job.reused is None:
            job.reused = job.n_done
        self._running.append(job)

    def _chunk(self, job: Job) -> list[int]:
        """What a job adds to the batch: its tokens up to the next checkpoint, or its last token and drafts."""
        next_checkpoint = next((n for n in job.checkpoints if n > job.n_done), len(job.tokens))
        chunk = job.tokens[job.n_done : min(job.n_done + self._settings.n_batch, next_checkpoint)]
        if self._drafter and job.n_done == len(job.tokens) - 1 >= len(job.query.prompt):
            job.drafts = self._draft(job, self._drafter)
        return chunk + job.drafts

    def _draft(self, job: Job, drafter: Context) -> list[int]:
        drafts: list[int] = []
        drafter.memory.clear()
        for _ in range(self._n_drafts(job)):
            [row] = drafter.decode(Batch.of({0: drafts[-1:] or job.tokens}, logits="last"))
            drafts.append(job.choose(row, len(job.tokens) + len(drafts)))
        return drafts

    def _n_drafts(self, job: Job) -> int:
        return min(self._settings.n_draft, job.n_left - 1)

    def _decode(self, chunks: dict[Job, list[int]]) -> HostArray:
        """Makes room at the cost of the cache first, and then of the youngest jobs, which leave `chunks`."""
        while chunks:
            try:
                return self._context.decode(Batch.of({job.seq: chunk for job, chunk in chunks.items()}))
            except MemoryFull:
                if not self._cache.evict():
                    self._preempt(chunks.popitem()[0])
        return np.empty(0)

    def _preempt(self, job: Job) -> None:
        self._running.remove(job)
        self._cache.release(job.seq)
        self._waiting.appendleft(job)
        job.drafts = []
        self._crowded = True
        self._counts["preemptions"] += 1

    def _sample(self, job: Job, rows: HostArray) -> Update:
        """A token from each row, for as long as the drafts agree."""
        tokens = []
        for row, draft in zip(rows, [*job.drafts, None], strict=True):
            job.tokens.append(token := job.choose(row, len(job.tokens)))
            logprobs = row - np.logaddexp.reduce(row, dtype=np.float64)
            tokens.append(Token(token, float(logprobs[token]), tuple(np.sort(logprobs)[::-1][:N_TOP].tolist())))
            if token != draft:
                break
        job.n_done = len(job.tokens) - 1
        if n_rejected := len(rows) - len(tokens):
            self._context.memory.seq_rm(job.seq, job.n_done)
            self._counts["rejected drafts"] += n_rejected
        job.drafts = self._head.drafts(rows[len(tokens) - 1], token, self._n_drafts(job)) if self._head else []
        if not job.n_left:
            self._retire(job)
        return Update(job.query.id, tokens, job.index, job.reused, ended=not job.n_left, computed=job.n_computed)

    def _retire(self, job: Job) -> None:
        self._store(job)
        self._running.remove(job)
        self._cache.release(job.seq)
        self._crowded = False

    def _store(self, job: Job) -> None:
        self._cache.store(job.seq, job.tokens[: job.n_done], job.query.salt)
