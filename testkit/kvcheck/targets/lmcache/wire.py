"""The messages from the connector's halves to the server. Each half's arrive in order, some steps after they are sent.

They go over LMCache's own sockets, one at a time. Whoever waits for a reply gets it at once.
"""

import contextlib
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from lmcache.integration.vllm.vllm_multi_process_adapter import HeartbeatThread
from lmcache.v1.multiprocess.futures import MessagingFuture
from lmcache.v1.multiprocess.transport.zmq_impl.mq import MessageQueueClient

from kvcheck import Died, Stuck
from kvcheck.targets.lmcache.process import SECONDS_TO_ANSWER, CacheProcess, as_method
from kvcheck.targets.vllm.memory import NULL_BLOCK

TRANSFERS = ("store", "retrieve")
LOOKUPS = ("lookup", "query_prefetch_status")
_SUBMIT = MessageQueueClient.submit_request


class _Message(MessagingFuture):  # type: ignore[misc]
    def __init__(self, operation: str, payloads: list[Any], due: int, hurry: Callable[["_Message"], None]) -> None:
        super().__init__()
        self.operation, self.payloads, self.due, self._hurry = operation, payloads, due, hurry
        self.source = b""
        """What the blocks of a store held when it was sent."""

    def wait(self, timeout: float | None = None) -> bool:
        """If it is never to be answered, the time is up at once."""
        if not self.query():
            self._hurry(self)
        return bool(self.query())


def _blocks(store: _Message) -> list[int]:
    _, _, groups, _ = store.payloads
    return [id for ids in groups for id in ids]


class Wire:
    def __init__(
        self, start: Callable[[int], CacheProcess], delays: Mapping[str, int], bytes_of: Callable[[list[int]], bytes]
    ) -> None:
        """`start` takes the server's port. `delays` has the most steps that an operation takes."""
        self._start, self._delays, self._bytes_of, self._dice = start, delays, bytes_of, random.Random(0)
        self.mishaps: set[str] = set()
        """What has befallen its stores. That is no failure, but it tells apart those that follow."""
        self._queues: defaultdict[Any, deque[_Message]] = defaultdict(deque)
        self._heartbeats: list[Any] = []
        self._step, self._has_restarted, self._is_cut = 0, False, False
        self.server, self.is_down = start(0), False

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """For the life of one engine."""
        try:
            with (
                mock.patch.object(MessageQueueClient, "submit_request", as_method(self._take)),
                mock.patch.object(HeartbeatThread, "start", as_method(self._heartbeats.append)),
            ):
                yield
        finally:
            for client in self._queues:
                if not client.socket.closed:  # its half failed to start
                    client.close()
            self._queues.clear()
            self._heartbeats.clear()

    def cut(self) -> None:
        """For good: no message is answered any more."""
        self.server.kill()
        self._is_cut = True

    def pass_step(self, *, is_idle: bool) -> None:
        """While the engine is idle, everything has time to arrive."""
        for client, messages in list(self._queues.items()):
            while messages and not self.is_down and (is_idle or messages[0].due <= self._step):
                self._deliver(client, messages.popleft())
        self._step += 1

    def beat(self) -> None:
        """Each half asks whether the server is there, as it does every ten seconds."""
        for heartbeat in self._heartbeats:
            heartbeat._execute()

    def kill_the_server(self) -> None:
        """It takes the transfers along that it had begun. Other messages wait in their sockets."""
        self.server.kill()
        self.is_down = self._has_restarted = True
        for client, messages in self._queues.items():
            self._queues[client] = deque(each for each in messages if each.operation not in TRANSFERS)

    def revive_the_server(self) -> None:
        self.server, self.is_down = self._start(self.server.port), False
        for client in self._queues:  # what is sent before a socket has connected again may be lost
            if not any(_SUBMIT(client, "noop", []).wait(0.25) for _ in range(4 * SECONDS_TO_ANSWER)):
                raise Stuck("a half does not connect to LMCache's server again")

    def _take(self, client: Any, operation: str, payloads: list[Any]) -> _Message:
        if client not in self._queues:
            # It is only for streams of events. If the server ends as it closes, it would block all of ZeroMQ.
            client.socket.disable_monitor()
        most = self._delays.get(operation, 0)
        due = self._step + most - int(self._dice.random() ** 2 * (most + 1))  # mostly late, which is when races show
        message = _Message(operation, payloads, due, lambda message: self._hurry(client, message))
        if operation == "store":
            message.source = self._bytes_of([id for id in _blocks(message) if id != NULL_BLOCK])
        self._queues[client].append(message)
        return message

    def _watch(self, store: _Message) -> None:
        blocks = _blocks(store)
        if self._bytes_of([id for id in blocks if id != NULL_BLOCK]) != store.source:
            self.mishaps.add("blocks were reused while they were stored")
        if NULL_BLOCK in blocks:
            self.mishaps.add("a store was given the null block")

    def _hurry(self, client: Any, message: _Message) -> None:
        if self._is_cut:
            return
        if self.is_down and message in self._queues[client]:
            if message.operation == "ping":
                return
            self.revive_the_server()  # the others wait five minutes, which is time enough
        while message in self._queues[client]:
            self._deliver(client, self._queues[client].popleft())

    def _deliver(self, client: Any, message: _Message) -> None:
        if message.operation == "store":
            self._watch(message)
        reply, deadline = _SUBMIT(client, message.operation, message.payloads), time.monotonic() + SECONDS_TO_ANSWER
        while not reply.wait(0.05):
            if error := self.server.settle():
                if self._has_restarted:  # it may not know the sender, who then has to do without a reply
                    return
                words = error.splitlines()[-1]
                if message.operation.startswith("register") and words.startswith("ValueError"):
                    raise ValueError(f"LMCache: {words.removeprefix('ValueError: ')}")  # it refuses the layers
                raise Died(f"LMCache's server left a {message.operation} unanswered: {words}", error)
            if time.monotonic() > deadline:
                raise Stuck(f"LMCache's server does not answer a {message.operation}")
        if message.operation != "report_block_allocation":  # which is only for its metrics
            self.server.settle()
        if reply.exception_:
            message.set_exception(reply.exception_)
        else:
            message.set_result(reply.result())
