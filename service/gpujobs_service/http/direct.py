"""A job's request on its way from the HTTP parser straight to its handler, while its body arrives."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from gpujobs_service.http.exchange import Exchange
from gpujobs_workers.memory.buffers import Block, ResourceScope

LONGEST_BODY = 1 << 20
"""Up to this size, reading a body on the event loop takes less time than handing it to a thread."""

Handler = Callable[[Exchange, Block, ResourceScope], Coroutine[Any, Any, None]]


class DirectRequest:
    """Its body is short enough to be sent to a worker as it is."""

    __slots__ = ("_body", "_handler", "_resources", "exchange")

    def __init__(self, handler: Handler, exchange: Exchange, resources: ResourceScope) -> None:
        self.exchange = exchange
        self._handler = handler
        self._resources = resources
        self._body = b""

    def add(self, part: bytes) -> None:
        self._body += part

    def handle(self) -> Coroutine[Any, Any, None]:
        return self._handler(self.exchange, self._body, self._resources)

    def give_up(self) -> bytes:
        """Return as much of the body as has come."""
        return self._body


class BufferedRequest(DirectRequest):
    """Its body goes into a buffer that is shared with a worker. The memory for that has been admitted."""

    __slots__ = ("_buffer", "filled")

    def __init__(self, handler: Handler, exchange: Exchange, resources: ResourceScope, length: int) -> None:
        super().__init__(handler, exchange, resources)
        self._buffer = resources.take(length)
        self.filled = 0

    @property
    def room(self) -> memoryview:
        return self._buffer.view[self.filled :]

    def add(self, part: bytes) -> None:
        self.room[: len(part)] = part
        self.filled += len(part)

    def handle(self) -> Coroutine[Any, Any, None]:
        return self._handler(self.exchange, self._buffer, self._resources)

    def give_up(self) -> bytes:
        with self._resources:
            return bytes(self._buffer.view[: self.filled])


class BodyReader(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol, so that the rest of a body goes from the socket into its buffer.

    On its way through the parser it would be copied three more times.
    """

    def __init__(self, request: BufferedRequest, connection: asyncio.Protocol, on_full: Callable[[], None]) -> None:
        self.start = request.filled
        """How much of the body the parser has seen."""
        self._request = request
        self._connection = connection
        self._on_full = on_full

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._request.room

    def buffer_updated(self, nbytes: int) -> None:
        self._request.filled += nbytes
        if not self._request.room:
            self._on_full()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
