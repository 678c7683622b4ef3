"""Talking to a server over HTTP, with a connection for each request."""

import contextlib
import http.client
import json
import queue
import socket
import threading
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from kvcheck.targets.serving.client import Stuck, Token, Update

ASCII_ONLY = {"grammar": r"root ::= [\x01-\x7F]*"}
"""llama-server does not report a token that ends inside a character, so no such token may be chosen."""

Parser = Callable[[str, Any], Iterable[Update]]
"""Given a request's id and one of its server-sent events."""


class Streams:
    def __init__(self, url: str, parse: Parser, patience: float, headers: Mapping[str, str] | None = None) -> None:
        self._url = urllib.parse.urlsplit(url)
        self._parse = parse
        self._patience = patience
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._open: dict[str, tuple[socket.socket, threading.Thread]] = {}
        self._updates: queue.SimpleQueue[tuple[str, Update | Exception]] = queue.SimpleQueue()

    def call(self, path: str, body: Any = None) -> tuple[int, str]:
        """A whole exchange: the status, and the text of the reply."""
        with contextlib.closing(self._send(path, body)) as connection:
            connection.sock.settimeout(self._patience)
            try:
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
            except TimeoutError:
                raise Stuck(f"nothing was answered in {self._patience:g} s") from None

    def open(self, id: str, path: str, body: Any, n: int) -> None:
        """Start a request that streams `n` completions."""
        connection = self._send(path, body)
        reader = threading.Thread(target=self._read, args=(id, connection, n), daemon=True)
        self._open[id] = connection.sock, reader
        reader.start()

    def step(self) -> list[Update]:
        try:
            id, update = self._updates.get(timeout=self._patience)
        except queue.Empty:
            raise Stuck(f"nothing was answered in {self._patience:g} s") from None
        if id not in self._open:
            return self.step()
        if isinstance(update, Exception):
            raise update
        return [update]

    def abort(self, id: str) -> None:
        """Hang up, and wait for the server to do so too. Until then, the request has a right to its memory."""
        line, reader = self._open[id]
        with contextlib.suppress(OSError):  # it has ended by itself
            line.shutdown(socket.SHUT_WR)
        reader.join(self._patience)
        self._drop(id)

    def close(self) -> None:
        for id in list(self._open):
            self._drop(id)

    def _drop(self, id: str) -> None:
        with contextlib.suppress(OSError):
            self._open.pop(id)[0].shutdown(socket.SHUT_RDWR)

    def _send(self, path: str, body: Any) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=self._patience)
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, self._url.path.rstrip("/") + path, data, self._headers)
        connection.sock.settimeout(None)  # a request may wait for as long as others are being answered
        return connection

    def _read(self, id: str, connection: http.client.HTTPConnection, n: int) -> None:
        try:
            with contextlib.closing(connection):
                last = self._relay(id, connection.getresponse())
            for update in [Update(id, refusal=last)] if last else [Update(id, index=i, ended=True) for i in range(n)]:
                self._updates.put((id, update))
        except Exception as error:
            self._updates.put((id, error))

    def _relay(self, id: str, response: http.client.HTTPResponse) -> str | None:
        """Returns the server's refusal, if it gives one."""
        if response.status != 200:
            return f"{response.status} {response.read(300).decode(errors='replace')}"
        for line in _lines(response):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:].decode(errors="replace"))
                if "error" in event:
                    return json.dumps(event["error"])
                for update in self._parse(id, event):
                    self._updates.put((id, update))
        return None


def _lines(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """Unlike the response's own, these end in an error if the stream breaks off."""
    rest = b""
    while piece := response.read1():
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines


def listed_token(entry: Mapping[str, Any]) -> Token:
    """From llama.cpp's form of logprobs, which writes NaN as null."""
    own, *top = (
        float("nan") if each["logprob"] is None else each["logprob"] for each in (entry, *entry["top_logprobs"])
    )
    return Token(entry["id"], own, tuple(top))
