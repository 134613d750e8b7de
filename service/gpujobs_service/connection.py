"""Everything that leans on uvicorn's internals.

ASGI hands a body over in small copies, on the event loop. Reading the socket from a thread, straight into a shared
buffer, is several times as fast, and several uploads can go at once.
"""

import asyncio
import contextlib
import os
import select
import socket
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gpujobs_workers.admission import Account

_KEY = "gpujobs.exchange"
_PATIENCE_MS = 5
_TURN_BYTES = 64 << 20
_SLOWEST_BYTES_PER_S = 4096

_readers = ThreadPoolExecutor(16, "gpujobs-receive")


class Patience:
    """Waiting for a body uses it up, and bytes restore it. So a trickle runs out of it just as silence does."""

    def __init__(self, most_s: float) -> None:
        self._left_s = self._most_s = most_s

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        since = time.monotonic()
        async with asyncio.timeout(self._left_s):
            yield
        self._left_s -= time.monotonic() - since

    def reward(self, nbytes: int) -> None:
        self._left_s = min(self._left_s + nbytes / _SLOWEST_BYTES_PER_S, self._most_s)


class Connection(HttpToolsProtocol):
    watcher: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The limit on idling between requests runs from the start, and until a request's head is complete.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            cast(Scope, self.scope)[_KEY] = Exchange(self, self.cycle)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if (method := self.parser.get_method()) == b"CONNECT":
                    return self.send_400_response("This is not a proxy.")
                # Java's client and `curl --http2` offer to upgrade, which makes the parser skip the body. Declining
                # means parsing the request again without the offer.
                lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.reset_parser()
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.watcher:
            self.watcher.cancel()

    def reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.


class Exchange:
    """One request and its answer."""

    def __init__(self, connection: Connection, cycle: RequestResponseCycle) -> None:
        self._connection = connection
        self._cycle = cycle

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        return cast(Exchange, scope[_KEY])

    def take_whole_body(self) -> bytes | None:
        """The body, if it has all arrived, as a small one usually has."""
        return None if self._cycle.more_body else bytes(self._cycle.body)

    def abandon(self) -> None:
        """Drop the connection of a caller who has gone, unanswered."""
        self._cycle.disconnected = True
        self._connection.transport.abort()

    async def receive_into(self, body: memoryview, patience: Patience, account: Account) -> None:
        """Fill `body`, which is as long as the Content-Length. Not for TLS. Raises `TimeoutError` on a stall."""
        connection, cycle = self._connection, self._cycle
        if cycle.disconnected or connection.transport.is_closing():
            raise ClientDisconnect
        filled = len(cycle.body)
        body[:filled] = cycle.body
        cycle.body = bytearray()
        if not cycle.more_body:
            return

        connection.flow.pause_reading()
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        keep_alive, cycle.keep_alive = cycle.keep_alive, False  # Until the parser is in step with the socket again.
        loop = asyncio.get_running_loop()
        with socket.socket(fileno=os.dup(connection.transport.get_extra_info("socket").fileno())) as peer:
            while filled < len(body):
                # A slow sender waits here, where it holds no thread.
                async with patience.waiting():
                    await _readable(peer)
                await account.admit(len(turn := body[filled : filled + _TURN_BYTES]))
                count = await loop.run_in_executor(_readers, _read_burst, peer, turn)
                account.refund(len(turn) - count)  # Memory is only taken as it is filled.
                patience.reward(count)
                filled += count
        if cycle.disconnected:
            raise ClientDisconnect
        cycle.keep_alive, cycle.more_body = keep_alive, False
        connection.reset_parser()
        connection.flow.resume_reading()

    @contextlib.contextmanager
    def cancelled_by_hang_up(self) -> Iterator[None]:
        """If the caller hangs up, whatever is awaited inside is cancelled, and `ClientDisconnect` comes out."""
        if self._cycle.disconnected:
            raise ClientDisconnect
        self._connection.flow.resume_reading()  # Or the hang-up would go unseen.
        task = self._connection.watcher = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if task is None or task.uncancel() or not self._connection.transport.is_closing():
                raise
            raise ClientDisconnect from None
        finally:
            self._connection.watcher = None

    @contextlib.contextmanager
    def unbuffered(self) -> Iterator[None]:
        """Inside, a `send` first waits until the transport refers to nothing that was sent before."""
        transport = self._connection.transport
        if not transport.is_closing():
            transport.set_write_buffer_limits(0, 0)
        try:
            yield
        finally:
            if not transport.is_closing():
                transport.set_write_buffer_limits()


async def _readable(peer: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(peer.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(peer.fileno())


def _read_burst(peer: socket.socket, into: memoryview) -> int:
    """Read for as long as bytes keep coming."""
    poll = select.poll()
    poll.register(peer, select.POLLIN)
    filled = 0
    while filled < len(into):
        try:
            count = peer.recv_into(into[filled:], 0, socket.MSG_DONTWAIT)
        except BlockingIOError:
            if poll.poll(_PATIENCE_MS):
                continue
            break
        except OSError:
            count = 0
        if not count:
            raise ClientDisconnect
        filled += count
    return filled
