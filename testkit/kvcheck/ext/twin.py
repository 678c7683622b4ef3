"""A request's `cache=False`, for an engine that can leave its cache out only as a whole. Images are judged by it."""

from collections.abc import Callable, Iterator, Mapping

from kvcheck.protocols.client import Query, Server, Update


class WithTwin:
    """A server, and a second one that keeps nothing. That is started for the first request that may reuse nothing."""

    def __init__(self, server: Server, start_twin: Callable[[], Server]) -> None:
        self._server, self._start_twin = server, start_twin
        self._twin: Server | None = None
        self._servers: dict[str, Server] = {}

    def send(self, query: Query) -> None:
        if query.cache:
            self._servers[query.id] = self._server
        else:
            self._servers[query.id] = self._twin = self._twin or self._start_twin()
        self._servers[query.id].send(query)

    def step(self) -> Iterator[Update]:
        yield from self._server.step()
        if self._twin:
            yield from self._twin.step()

    def abort(self, id: str) -> None:
        self._servers[id].abort(id)

    def counts(self) -> Mapping[str, int]:
        return self._server.counts()

    def close(self) -> None:
        self._server.close()
        if self._twin:
            self._twin.close()
