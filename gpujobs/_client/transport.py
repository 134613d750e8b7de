"""An httpx transport that sends from, and receives into, arrays' own memory. The usual one copies each byte thrice."""

import contextlib
import http.client
import os
import selectors
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import httpx

READ_INTO = "gpujobs.read_into"
"""The extension of a response that fills a buffer with the next bytes of its body."""

_LONGEST_IDLE_S = 30  # Less than the service waits before it hangs up.

_Idle = deque[tuple[http.client.HTTPConnection, float, int]]
"""Each with the time, and the process that opened it: after a fork, two would take each other's answers."""


class DirectTransport(httpx.BaseTransport):
    """For one origin."""

    def __init__(self) -> None:
        self._idle: _Idle = deque()
        weakref.finalize(self, _close_all, self._idle)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        connection = self._reuse() or _connect(request.url, timeouts["connect"])
        with _closing_on_failure(connection):
            connection.sock.settimeout(timeouts["read"])
            with contextlib.suppress(ConnectionError):  # A refusal can come before the body has been read.
                _send(connection, request)
            answer = connection.getresponse()
        body = _Body(connection, answer, lambda: self._idle.append((connection, time.monotonic(), os.getpid())))
        return httpx.Response(
            answer.status, headers=answer.getheaders(), stream=body, extensions={READ_INTO: body.read_into}
        )

    def close(self) -> None:
        _close_all(self._idle)

    def _reuse(self) -> http.client.HTTPConnection | None:
        with contextlib.suppress(IndexError), selectors.DefaultSelector() as selector:
            while True:
                connection, since, pid = self._idle.pop()
                selector.register(connection.sock, selectors.EVENT_READ)
                is_fresh = pid == os.getpid() and time.monotonic() - since < _LONGEST_IDLE_S
                if is_fresh and not selector.select(0):  # Only a hang-up is readable.
                    return connection
                selector.unregister(connection.sock)
                connection.close()
        return None


class _Body(httpx.SyncByteStream):
    def __init__(
        self, connection: http.client.HTTPConnection, answer: http.client.HTTPResponse, give_back: Callable[[], None]
    ) -> None:
        self._connection = connection
        self._answer = answer
        self._give_back = give_back

    def read_into(self, buffer: memoryview) -> int:
        with _closing_on_failure(self._connection):
            if not (count := self._answer.readinto(buffer)):
                raise ConnectionError("the answer was cut short")
        return count

    def __iter__(self) -> Iterator[bytes]:
        with _closing_on_failure(self._connection):
            yield self._answer.read()

    def close(self) -> None:
        if self._answer.isclosed() and self._connection.sock:
            self._give_back()
        else:
            self._answer.close()
            self._connection.close()


def _connect(url: httpx.URL, timeout_s: float) -> http.client.HTTPConnection:
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with _closing_on_failure(connection := kind(url.host, url.port or kind.default_port, timeout=timeout_s)):
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection


def _send(connection: http.client.HTTPConnection, request: httpx.Request) -> None:
    connection.putrequest(request.method, request.url.raw_path.decode(), skip_host=True, skip_accept_encoding=True)
    for name, value in request.headers.multi_items():
        connection.putheader(name, value)
    chunks: Any = request.stream
    connection.endheaders(chunks)


@contextlib.contextmanager
def _closing_on_failure(connection: http.client.HTTPConnection) -> Iterator[None]:
    """Hanging up is also what cancels a job after Ctrl-C."""
    try:
        yield
    except BaseException as error:
        connection.close()
        if isinstance(error, OSError | http.client.HTTPException):
            raise httpx.TransportError(str(error)) from error
        raise


def _close_all(idle: _Idle) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop()[0].close()
