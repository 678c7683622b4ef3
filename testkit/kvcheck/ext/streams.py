"""Talking to a server over HTTP, with a connection for each request."""

import contextlib
import email.utils
import http.client
import json
import queue
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kvcheck.api_key import redacted
from kvcheck.protocols.client import PATIENCE, Denied, Stuck, Token, Update

ASCII_ONLY = {"grammar": r"root ::= [\x01-\x7F] root"}
"""llama-server does not report a token that ends inside a character, so no such token may be chosen.

No text completes this grammar, so it bars the stop token too.
"""
_FORBIDDEN = (401, 403, 407)
_BUSY = (429, 502, 503, 504)
_FIRST_PAUSE = 0.1

Parser = Callable[[str, Any], Iterable[Update]]
"""Given a request's id and one of its server-sent events."""


class _Busy(Exception):
    def __init__(self, words: str, retry_after: str) -> None:
        super().__init__(words)
        date = email.utils.parsedate_tz(retry_after)
        self.seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
        with contextlib.suppress(ValueError):
            self.seconds = float(retry_after)


class _Stream(NamedTuple):
    line: socket.socket
    reader: threading.Thread
    request: tuple[str, Any, int]


class Streams:
    def __init__(self, url: str, parse: Parser, headers: Mapping[str, str] | None = None) -> None:
        self._url = urllib.parse.urlsplit(url)
        self._parse = parse
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._open: dict[str, _Stream] = {}
        self._updates: queue.SimpleQueue[tuple[str, Update | Exception]] = queue.SimpleQueue()
        self._waited = 0.0
        """Seconds that the server has been busy for, since it last answered."""

    def call(self, path: str, body: Any = None) -> tuple[int, str]:
        """A whole exchange: the status, and the text of the reply."""
        while True:
            with contextlib.closing(self._send(path, body)) as connection:
                connection.sock.settimeout(PATIENCE.get())
                try:
                    response = _admitted(connection)
                    return response.status, response.read().decode(errors="replace")
                except TimeoutError:
                    raise _silence() from None
                except _Busy as busy:
                    self._wait_out(busy)

    def open(self, id: str, path: str, body: Any, n: int) -> None:
        """Start a request that streams `n` completions."""
        connection = self._send(path, body)
        reader = threading.Thread(target=self._read, args=(id, connection, n), daemon=True)
        self._open[id] = _Stream(connection.sock, reader, (path, body, n))
        reader.start()

    def step(self) -> list[Update]:
        try:
            id, update = self._updates.get(timeout=PATIENCE.get())
        except queue.Empty:
            raise _silence() from None
        if id not in self._open:
            return self.step()
        if isinstance(update, _Busy):
            self._wait_out(update)
            self.open(id, *self._open[id].request)
            return [Update(id, postponed=True)]
        if isinstance(update, Exception):
            raise update
        self._waited = 0
        return [update]

    def abort(self, id: str) -> None:
        """Hang up, and wait for the server to do so too. Until then, the request has a right to its memory."""
        with contextlib.suppress(OSError):  # it has ended by itself
            self._open[id].line.shutdown(socket.SHUT_WR)
        self._open[id].reader.join(PATIENCE.get() / 2)
        self._drop(id)

    def close(self) -> None:
        for id in list(self._open):
            self._drop(id)

    def _wait_out(self, busy: _Busy) -> None:
        """For as long as the server asks. If it does not say, each pause is as long as all before it."""
        pause = max(_FIRST_PAUSE, busy.seconds if busy.seconds > 0 else self._waited)
        self._waited += pause
        if self._waited > PATIENCE.get():
            raise Denied(f"the server is busy for more than {PATIENCE.get():g} s, which --timeout can raise: {busy}")
        time.sleep(pause)

    def _drop(self, id: str) -> None:
        with contextlib.suppress(OSError):
            self._open.pop(id).line.shutdown(socket.SHUT_RDWR)

    def _send(self, path: str, body: Any) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=PATIENCE.get())
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        connection.request(method, self._url.path.rstrip("/") + path, data, self._headers)
        connection.sock.settimeout(None)  # a request may wait for as long as others are being answered
        return connection

    def _read(self, id: str, connection: http.client.HTTPConnection, n: int) -> None:
        try:
            with contextlib.closing(connection):
                last = self._relay(id, _admitted(connection))
            for update in [Update(id, refusal=last)] if last else [Update(id, index=i, ended=True) for i in range(n)]:
                self._updates.put((id, update))
        except Exception as error:
            self._updates.put((id, error))

    def _relay(self, id: str, response: http.client.HTTPResponse) -> str | None:
        """Returns the server's refusal, if it gives one."""
        if response.status != 200:
            return _complaint(response)
        for event in map(json.loads, _documents(response)):
            if event.get("error"):
                return redacted(json.dumps(event["error"]))
            for update in self._parse(id, event):
                self._updates.put((id, update))
        return None


def _silence() -> Stuck:
    return Stuck(f"nothing was answered in {PATIENCE.get():g} s")


def _admitted(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    """The response, unless it comes from the deployment's gate."""
    response = connection.getresponse()
    if response.status in _FORBIDDEN:
        raise Denied(f"the server does not let kvcheck in; a key goes in KVCHECK_API_KEY: {_complaint(response)}")
    if response.status in _BUSY:
        raise _Busy(_complaint(response), response.headers.get("Retry-After", ""))
    return response


def _complaint(response: http.client.HTTPResponse) -> str:
    return f"{response.status} {redacted(response.read(2000).decode(errors='replace'))[:300]}"


def _documents(response: http.client.HTTPResponse) -> Iterable[str | bytes]:
    match response.headers.get_content_type():
        case "application/json":  # it does not stream
            return [response.read()]
        case "application/x-ndjson":
            return filter(None, _lines(response))
    return _events(response)


def _events(response: http.client.HTTPResponse) -> Iterator[str]:
    """The data of each server-sent event that is a JSON object."""
    data: list[str] = []
    for line in _lines(response):
        field, _, value = line.partition(":")
        if field == "data":
            data.append(value)
        elif not line:
            text, data = "\n".join(data).strip(), []
            if text.startswith("{"):
                yield text


def _lines(response: http.client.HTTPResponse) -> Iterator[str]:
    """Unlike the response's own, these end in an error if the stream breaks off. The last is blank."""
    rest = b""
    while piece := response.read1():
        lines = (rest + piece).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()  # a CR may be half of a CRLF
        yield from (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in lines)
    yield from (rest.decode("utf-8-sig", "replace").rstrip("\r"), "")


def listed_token(entry: Mapping[str, Any]) -> Token:
    """From llama.cpp's form of logprobs. It writes NaN as null, and then still lists the highest."""
    if not entry.get("top_logprobs"):
        return Token(entry["id"], entry.get("logprob"))
    own, *top = (
        float("nan") if each["logprob"] is None else each["logprob"] for each in (entry, *entry["top_logprobs"])
    )
    return Token(entry["id"], own, tuple(top))
