"""The default transport of `AsyncClient`: asyncio connections that receive into arrays' own memory."""

import asyncio
import contextlib
import socket
from typing import cast

from gpujobs._client.transports.base import (
    CONNECT_TIMEOUT_S,
    SMALL_BODY_BYTES,
    Endpoint,
    Request,
    Response,
    body_pieces,
)
from gpujobs._client.transports.buffers import BodyAllocator
from gpujobs._client.transports.keepalive import KeepAlive
from gpujobs._client.transports.reader import ResponseReader


class AsyncioTransport:
    """A pool of connections to one service. A connection is only reused on the event loop that opened it."""

    def __init__(self, endpoint: Endpoint, progress: bool | None) -> None:
        self._endpoint = endpoint
        self._progress = progress
        self._buffers = BodyAllocator()
        self._idle: dict[asyncio.AbstractEventLoop, list[_Connection]] = {}

    async def send(self, request: Request) -> Response:
        loop = asyncio.get_running_loop()
        connection = self._take_idle(loop) or await self._connect(loop)
        try:
            if request.timeout_s is None:
                response = await self._exchange(connection, request)
            else:
                async with asyncio.timeout(request.timeout_s):
                    response = await self._exchange(connection, request)
        except BaseException:
            connection.close()  # Hanging up is also what cancels the job of a cancelled task.
            raise
        if connection.is_reusable():
            connection.keep_alive.mark_idle()
            self._idle.setdefault(loop, []).append(connection)
        else:
            connection.close()
        return response

    async def close(self) -> None:
        for connection in self._idle.pop(asyncio.get_running_loop(), []):
            connection.close()
        self._idle.clear()
        await asyncio.sleep(0)  # The loop closes the sockets on its next pass.

    def _take_idle(self, loop: asyncio.AbstractEventLoop) -> "_Connection | None":
        idle = self._idle.get(loop)
        while idle:
            connection = idle.pop()
            if connection.is_reusable() and connection.keep_alive.is_fresh():
                return connection
            connection.close()
        return None

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> "_Connection":
        for other_loop in list(self._idle):
            if other_loop.is_closed():
                self._idle.pop(other_loop, None)
        connection = _Connection(loop, ResponseReader(self._buffers, self._progress))
        endpoint = self._endpoint
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            await loop.create_connection(lambda: connection, endpoint.host, endpoint.port, ssl=endpoint.tls)
        return connection

    async def _exchange(self, connection: "_Connection", request: Request) -> Response:
        body_bytes = sum(map(len, request.body))
        head = self._endpoint.encode_head(request, body_bytes)
        if body_bytes <= SMALL_BODY_BYTES:
            outcome = await connection.start(b"".join([head, *request.body]))
        else:
            pending = connection.start(head)
            with contextlib.closing(body_pieces(request.body, self._progress)) as pieces:
                for piece in pieces:
                    if not await connection.write(piece):
                        break
            outcome = await pending
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class _Connection(asyncio.BufferedProtocol):
    keep_alive: KeepAlive
    _transport: asyncio.Transport

    def __init__(self, loop: asyncio.AbstractEventLoop, reader: ResponseReader) -> None:
        self._loop = loop
        self._reader = reader
        self._outcome: asyncio.Future[Response | Exception] | None = None
        """The response to the request in flight, or the reason that there is none. None while no request is."""
        self._is_broken = False
        self._can_write = asyncio.Event()
        self._can_write.set()

    def start(self, message: bytes) -> asyncio.Future[Response | Exception]:
        """Write a request's head, with its body if that is small, and return the future of its outcome."""
        outcome = self._outcome = self._loop.create_future()
        if self._is_broken:
            self._settle(ConnectionError("the connection was closed"))
        else:
            self._transport.write(message)
        return outcome

    async def write(self, piece: memoryview) -> bool:
        """Write a piece of the body, unless the service has already refused the request or hung up."""
        await self._can_write.wait()
        await asyncio.sleep(0)  # The loop has to read a refusal before a write fails on the closed connection.
        if self._outcome is None or self._transport.is_closing():
            self._is_broken = True
            return False
        self._transport.write(piece)
        return True

    def is_reusable(self) -> bool:
        if self._is_broken or self._transport.is_closing():
            return False
        return self._reader.is_reusable and not self._transport.get_write_buffer_size()

    def close(self) -> None:
        self._reader.close()
        if self.keep_alive.is_inherited():
            return  # Its event loop shares a selector with the parent process, which must not be changed.
        if not self._transport.is_closing():
            with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as sock:
                sock.shutdown(socket.SHUT_RDWR)  # Closing does not hang up while a forked child has a copy.
        self._transport.abort()

    def _settle(self, outcome: Response | Exception) -> None:
        if self._outcome is not None and not self._outcome.cancelled():
            self._outcome.set_result(outcome)
        self._outcome = None
        self._can_write.set()

    def _advance(self, count: int) -> None:
        try:
            if response := self._reader.advance(count):
                self._settle(response)
        except (OSError, MemoryError) as error:
            self._is_broken = True
            self._settle(error)

    # asyncio calls the methods below.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.keep_alive = KeepAlive(sock.fileno())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.space()

    def buffer_updated(self, nbytes: int) -> None:
        if self._outcome is None:  # These bytes answer no request, so they must not be taken for the next response.
            self._is_broken = True
            self._transport.abort()
        else:
            self._advance(nbytes)

    def eof_received(self) -> None:
        self._is_broken = True
        if self._outcome is not None:
            self._advance(0)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_broken = True
        self._settle(error or ConnectionError("the connection was closed"))

    def pause_writing(self) -> None:
        self._can_write.clear()

    def resume_writing(self) -> None:
        self._can_write.set()
