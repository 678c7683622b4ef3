"""LMCache's server, in a process of its own on a loopback port.

It is forked, since its imports take as long as fifty cases. Its periodic work is done when it is told, and not by the
clock, so that a case always does the same.
"""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import zmq
from lmcache.v1.distributed.l2_adapters.factory import load_all_adapters
from lmcache.v1.distributed.storage_controllers import eviction_controller
from lmcache.v1.multiprocess import server as cache_server
from lmcache.v1.multiprocess.native_completion import DeviceHostFuncDispatcher
from lmcache.v1.multiprocess.transport.zmq_impl import mq

from kvcheck import Died, Stuck

_N_EVICTORS = 2
"""The threads that evict: one for each tier."""
_BACKLOGS = (
    "pending_keys_count",
    "in_flight_task_count",
    "submission_queue_size",
    "pending_queue_size",
    "in_flight_request_count",
)
SECONDS_TO_ANSWER = 30


def as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """To be put in a class. It is given the instance first, even if it is bound to another."""
    return lambda instance, *arguments: function(instance, *arguments)  # noqa: PLW0108


class CacheProcess:
    def __init__(self, arguments: Sequence[str], port: int = 0) -> None:
        """The arguments are those of `lmcache server`."""
        _import_what_it_would()
        self._pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _run_the_server([*arguments, "--host=127.0.0.1", f"--port={port}"], theirs)
        theirs.close()
        try:
            self.port: int = self._answer()
        except BaseException:
            self.kill()
            raise

    def settle(self) -> str | None:
        """Wait for its work on disk. Returns the error of a message that it has left unanswered, if it has."""
        return self._ask("settle")  # type: ignore[no-any-return]

    def evict(self) -> int:
        """Let a second pass for its eviction. Returns how many tiers have shrunk."""
        return int(self._ask("evict"))

    def kill(self) -> int:
        """Returns its exit status."""
        if not self._pipe.closed:
            self._pipe.close()
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status

    def _ask(self, command: str) -> Any:
        with contextlib.suppress(OSError):  # its last words may still be there to read
            self._pipe.send(command)
        return self._answer()

    def _answer(self) -> Any:
        try:
            if not self._pipe.poll(SECONDS_TO_ANSWER):
                raise Stuck("LMCache's server does not come to rest")
            answer, death = self._pipe.recv()
        except (EOFError, OSError):
            status = self.kill()
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise Died(f"LMCache's server {how}") from None
        if death:
            raise Died(f"a thread of LMCache's server raised {death.splitlines()[-1]}", death)
        return answer


@functools.cache
def _import_what_it_would() -> None:
    load_all_adapters()
    getattr(cache_server, "discover_modules", list)()
    for name in ("multiprocess.transport.zmq_impl.server", "platform.devices.cpu.cache_context"):
        importlib.import_module(f"lmcache.v1.{name}")


def _run_the_server(arguments: Sequence[str], pipe: Any) -> NoReturn:
    """Until the pipe closes, as it does however the parent ends."""

    def die(error: BaseException | None) -> NoReturn:
        with contextlib.suppress(OSError):
            pipe.send((None, "".join(traceback.format_exception(error))))
        os._exit(1)

    try:
        threading.excepthook = lambda hook: die(hook.exc_value)
        server = _SteppedServer(arguments)
        pipe.send((server.port, None))
        while True:
            pipe.send((getattr(server, pipe.recv())(), None))
    except BaseException as error:
        die(error)


class _SteppedServer(logging.Handler):
    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        self._unanswered: list[str] = []
        mq.logger.setLevel(logging.ERROR)
        mq.logger.handlers = [self]
        self._sleepers: queue.Queue[threading.Event] = queue.Queue()
        eviction_controller.time = SimpleNamespace(sleep=self._sleep, monotonic=time.monotonic)
        self._dispatchers: list[Any] = []
        """They end a transfer's locks [v1/multiprocess/native_completion.py]."""
        DeviceHostFuncDispatcher.start = as_method(self._dispatchers.append)
        sys.argv = ["lmcache server", *arguments]
        parsed = cache_server.parse_args()
        transport, engine = cache_server.run_cache_server(
            cache_server.parse_args_to_mp_server_config(parsed),
            cache_server.parse_args_to_config(parsed),
            cache_server.parse_args_to_observability_config(parsed),
            return_engine=True,
            start_prometheus_http_server=False,
        )
        self.port = int(transport.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._storage = engine.storage_manager
        self._controllers = [each for each in self._parts() if hasattr(each, "request_remove_adapter")]
        self._asleep = [self._sleepers.get() for _ in range(_N_EVICTORS)]

    def emit(self, record: logging.LogRecord) -> None:
        """A handler that raises is logged, and its message gets no reply."""
        if record.exc_info:
            self._unanswered.append("".join(traceback.format_exception(record.exc_info[1])))

    def settle(self) -> str | None:
        for dispatcher in self._dispatchers:
            dispatcher._drain_once()
        while self._is_busy() or self._is_busy():  # the first look may fall between two stages of one task
            time.sleep(0.0002)
        return self._unanswered.pop() if self._unanswered else None

    def evict(self) -> int:
        before = self._usage()
        for i, sleeper in enumerate(self._asleep):
            sleeper.set()
            self._asleep[i] = self._sleepers.get()
        return sum(new < old for old, new in zip(before, self._usage(), strict=True))

    def _sleep(self, seconds: float) -> None:
        self._sleepers.put(woken := threading.Event())
        woken.wait()

    def _parts(self) -> Iterator[Any]:
        for part in vars(self._storage).values():
            yield from part.values() if isinstance(part, dict) else [part]

    def _is_busy(self) -> bool:
        """To remove an adapter that a controller does not have waits for the top of its loop, and does no more."""
        for controller in self._controllers:
            controller.request_remove_adapter(-1).wait()
        return any(each.report_status().get(name) for each in self._controllers for name in _BACKLOGS)

    def _usage(self) -> list[int]:
        status = self._storage.report_status()
        on_disk = [each["total_bytes_used"] for each in status["l2_eviction_controller"]["adapters"]]
        return [status["l1_manager"]["memory_used_bytes"], *on_disk]
