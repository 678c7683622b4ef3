"""An engine and an LMCache server, as one server of which either side may be restarted."""

import contextlib
import copy
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lmcache.v1.platform.devices.cpu.shm import migrate_to_shm_and_wrap, shm_unlink

from kvcheck import Declined, Query, Update
from kvcheck.ext import Breach
from kvcheck.targets.lmcache.process import CacheProcess
from kvcheck.targets.lmcache.wire import LOOKUPS, TRANSFERS, Wire
from kvcheck.targets.vllm.configuration import configure
from kvcheck.targets.vllm.executor import Machine
from kvcheck.targets.vllm.resting import has_work
from kvcheck.targets.vllm.server import Habits, VllmServer
from kvcheck.targets.vllm.tensors import TensorMemory

_STEPS_TO_NOTICE, _STEPS_TO_RETURN = 1, 3
"""After the server is killed."""
_MOST_RESTARTS = 3
"""Each costs as much as a short case."""


@dataclass(frozen=True, kw_only=True)
class Cache:
    """LMCache's server, and what befalls it."""

    arguments: Sequence[str]
    disk: Mapping[str, Any] | None = None
    """Its `--l2-adapter`, without the path."""
    lookup_delay: int = 0
    steps_a_second: int = 1
    """It evicts once a second."""
    restart: str | None = None
    """`server` is killed once, and is away for a heartbeat. `server-briefly` is back before that."""
    restart_request: int = 1
    """After this one, `engine` or `both` restart, for the next few requests that find no other open."""
    restart_step: int = 0
    """The server alone is killed so many steps after that request is sent, or when the engine is next idle."""


class _WatchedEngine(VllmServer):
    after_step: Callable[[bool], None]

    @property
    def is_idle(self) -> bool:
        return not has_work(self._core)

    @property
    def has_open_requests(self) -> bool:
        return bool(self._n_seen)

    @property
    def memory(self) -> TensorMemory:
        assert isinstance(self._executor.memory, TensorMemory)
        return self._executor.memory

    def take_over_from(self, former: "_WatchedEngine") -> None:
        """So that a failure can say whose fingerprint it found."""
        self._texts.update(former._texts)

    def _step(self) -> Iterator[Update]:
        yield from super()._step()
        self.after_step(self.is_idle and self._habits.idles)


class Deployment:
    def __init__(self, config: Mapping[str, Any], machine: Machine, habits: Habits, cache: Cache) -> None:
        self._config, self._habits, self._cache = config, habits, cache
        mode = config["kv_transfer"]["kv_connector_extra_config"]["lmcache.mp.mp_transfer_mode"]
        self._machine = replace(machine, share=self._share) if mode == "lmcache_driven" else machine
        self._counts: Counter[str] = Counter()
        self._n_requests = self._n_steps = 0
        self._outage: int | None = None
        """The step at which the server is killed."""
        with contextlib.ExitStack() as to_close:
            self._folder = to_close.enter_context(tempfile.TemporaryDirectory())
            delays = dict.fromkeys(TRANSFERS, machine.link.delay) | dict.fromkeys(LOOKUPS, cache.lookup_delay)
            self._wire = Wire(self._start_the_server, delays, self._bytes_of)
            to_close.callback(self._wire.cut)
            self._engines_life = to_close.enter_context(contextlib.ExitStack())
            self._start_the_engine()
            self._to_close = to_close.pop_all()

    def _start_the_server(self, port: int) -> CacheProcess:
        disk = self._cache.disk and json.dumps({**self._cache.disk, "base_path": self._folder})
        return CacheProcess([*self._cache.arguments, *([f"--l2-adapter={disk}"] if disk else [])], port)

    def _bytes_of(self, blocks: list[int]) -> bytes:
        return self._engine.memory.bytes_of(blocks)

    def _share(self, buffer: Any) -> None:
        """LMCache would move the bytes only of the tensors that it is given, and not of our views of them."""
        self._engines_life.callback(shm_unlink, migrate_to_shm_and_wrap(buffer).shm_name)

    def _start_the_engine(self) -> None:
        arguments = copy.deepcopy(dict(self._config))
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self._wire.server.port}
        arguments["kv_transfer"]["kv_connector_extra_config"].update(address)
        self._engines_life.enter_context(self._wire.connected())
        self._engine = _WatchedEngine(configure(**arguments), self._machine, self._habits)
        self._engine.after_step = self._after_step
        self._engines_life.callback(self._engine.close)

    def send(self, query: Query) -> None:
        cache = self._cache
        if self._n_requests >= cache.restart_request and not self._engine.has_open_requests:
            self._end_the_outage()
            if cache.restart in ("engine", "both") and self._counts["restarts"] < _MOST_RESTARTS:
                self._restart_the_engine()
        self._n_requests += 1
        if cache.restart in ("server", "server-briefly") and self._n_requests == cache.restart_request:
            self._outage = self._n_steps + cache.restart_step
        self._engine.send(query)

    def _restart_the_engine(self) -> None:
        self._wire.pass_step(is_idle=True)
        self._counts.update({**self._engine.counts(), "restarts": 1})
        self._engines_life.close()
        if self._cache.restart == "both":
            self._wire.kill_the_server()
            self._wire.revive_the_server()
        former = self._engine
        self._start_the_engine()
        self._engine.take_over_from(former)

    def _after_step(self, is_idle: bool) -> None:
        self._go_on_with_the_outage()
        self._wire.pass_step(is_idle=is_idle)
        if not self._wire.is_down and self._n_steps % self._cache.steps_a_second == 0:
            self._counts["evictions"] += self._wire.server.evict()
        self._n_steps += 1

    def _go_on_with_the_outage(self) -> None:
        if self._outage is None:
            return
        age, is_brief = self._n_steps - self._outage, self._cache.restart == "server-briefly"
        if age == 0:
            self._wire.kill_the_server()
            self._counts["restarts"] += 1
        if age == _STEPS_TO_NOTICE and not is_brief:
            self._wire.beat()
        if age == _STEPS_TO_RETURN:
            if self._wire.is_down:
                self._wire.revive_the_server()
            self._wire.beat()
            self._outage = None

    def _end_the_outage(self) -> None:
        """No request is open, so the steps give no news."""
        while self._outage is not None:
            if self._engine.is_idle:
                self._after_step(True)
            else:
                self.step()

    def step(self) -> list[Update]:
        try:
            return self._engine.step()
        except Breach as breach:
            if not self._wire.mishaps:
                raise
            what = f"{breach.what}, after {' and '.join(sorted(self._wire.mishaps))}"
            raise Breach(what, breach.detail, breach.request, leaks=breach.leaks) from None

    def abort(self, id: str) -> None:
        self._engine.abort(id)

    def reset(self) -> None:
        """LMCache makes no claim to drop what is in transit, so that arrives first."""
        if self._outage is not None:
            raise Declined("LMCache's server is being restarted")
        self._wire.pass_step(is_idle=True)
        self._engine.reset()

    def counts(self) -> Mapping[str, int]:
        return self._counts + Counter(self._engine.counts())

    def close(self) -> None:
        self._wire.cut()
        self._to_close.close()
