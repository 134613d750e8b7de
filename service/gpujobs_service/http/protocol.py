"""Everything that leans on uvicorn's internals: handing the socket to `bulk`, and passing requests to `shortcuts`."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gpujobs.core.wire.answer import Chunk
from gpujobs_service.http import bulk
from gpujobs_workers.memory.admission import Account

_KEY = "gpujobs.exchange"
_BLANK_LINE = b"\r\n\r\n"
_LONGEST_HEAD = 4096
_BODY_LAG_S = 0.05


class Taker(Protocol):
    """Who may take the requests that have a certain head, unparsed."""

    body_bytes: int

    def take(self, repeat: "Repeat") -> bool: ...


class Connection(HttpToolsProtocol):
    watcher: asyncio.Task[Any] | None = None
    repeat: "Repeat | None" = None
    """The request that is being kept from the parser."""
    _head: bytes | None = None
    _is_overdue = False
    _is_between_requests = True
    _repeated_at = 0.0

    def __init__(self, takers: Mapping[bytes, Taker], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._takers = takers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The limit on idling between requests runs from the start, and until a request's head is complete.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        if repeat := self.repeat:
            repeat.sent += data
            self._offer(repeat)
        elif (head := self._first_head(data)) and (taker := self._takers.get(head)):
            self._offer(repeat := Repeat(self, data, len(head), taker))
            if len(data) < repeat.end:  # Most clients send the head by itself.
                self.loop.call_later(_BODY_LAG_S, repeat.stop_waiting_for_body)
        else:
            self.parse(data, head)

    def parse(self, data: bytes, head: bytes | None, *, is_overdue: bool = False) -> None:
        """`head` is that of the job whose request `data` begins."""
        self._head, self._is_overdue = head, is_overdue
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

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            head, self._head = self._head, None
            is_plain = (
                self.cycle.keep_alive and not self.expect_100_continue and b"content-length" in dict(self.headers)
            )
            cast(Scope, self.scope)[_KEY] = Exchange(
                self, self.cycle, head if is_plain else None, bool(head) and self._is_overdue
            )

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.repeat = None
        if self.watcher:
            self.watcher.cancel()

    def shutdown(self) -> None:
        if self.repeat:
            self.repeat.hand_over()
        super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """A repeat does not stop to set the timer anew."""
        if (left_s := self._repeated_at + self.timeout_keep_alive - time.monotonic()) > 0:
            self.timeout_keep_alive_task = self.loop.call_later(left_s, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def reset_parser(self) -> None:
        self._is_between_requests = True
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def _first_head(self, data: bytes) -> bytes | None:
        """If `data` begins a job's request, and the connection has nothing else under way."""
        is_free = (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused
        if not (is_free and self._is_between_requests and data.startswith(b"POST /jobs")):
            return None
        end = data.find(_BLANK_LINE, 0, _LONGEST_HEAD)
        return data[: end + len(_BLANK_LINE)] if end > 0 else None

    def _offer(self, repeat: "Repeat") -> None:
        self.repeat, self._repeated_at = repeat, repeat.since
        if len(repeat.sent) > repeat.end or (len(repeat.sent) == repeat.end and not repeat.taker.take(repeat)):
            repeat.hand_over()


class Repeat:
    """A request whose head is, byte for byte, one that has been parsed, let in and answered before."""

    __slots__ = ("_connection", "end", "sent", "since", "start", "taker")

    def __init__(self, connection: Connection, sent: bytes, start: int, taker: Taker) -> None:
        self._connection = connection
        self.sent = sent
        self.start, self.end = start, start + taker.body_bytes
        """Of the body."""
        self.taker = taker
        self.since = time.monotonic()

    @property
    def is_waiting(self) -> bool:
        return self._connection.repeat is self

    def answer(self, fields: bytes, body: bytes) -> None:
        connection = self._connection
        connection.repeat = None
        if not connection.transport.is_closing():
            [(_, date)] = connection.server_state.default_headers
            head = b"HTTP/1.1 200 OK\r\ndate: %b\r\ncontent-length: %d\r\n%b\r\n%b"
            connection.transport.write(head % (date, len(body), fields, body))

    def stop_waiting_for_body(self) -> None:
        if len(self.sent) < self.end:
            self.hand_over()

    def hand_over(self, *, is_overdue: bool = False) -> None:
        """To the usual way."""
        if self.is_waiting:
            self._connection.repeat = None
            self._connection.parse(self.sent, self.sent[: self.start], is_overdue=is_overdue)


class Exchange:
    """One request and its answer."""

    def __init__(
        self, connection: Connection, cycle: RequestResponseCycle, head: bytes | None, is_overdue: bool
    ) -> None:
        self._connection = connection
        self._cycle = cycle
        self.is_overdue = is_overdue
        """Whether it has already waited on a shortcut."""
        self.head = head
        """As it was sent, if it is one that could be taken as a `Repeat`."""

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

    async def receive_into(self, body: memoryview, timeout: bulk.MinRateTimeout, account: Account) -> None:
        """Fill `body`, which is as long as the Content-Length. Raises `TimeoutError` on a stall."""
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
        with self._socket() as peer:
            await bulk.receive(peer, body[filled:], timeout, account)
        if cycle.disconnected:
            raise ClientDisconnect
        cycle.keep_alive, cycle.more_body = keep_alive, False
        connection.reset_parser()
        connection.flow.resume_reading()

    async def send_from(self, chunks: Sequence[Chunk]) -> None:
        """All the body of an answer that has been started, but for the empty `send` that ends it."""
        transport = self._connection.transport
        try:
            if transport.is_closing():
                raise ClientDisconnect
            transport.set_write_buffer_limits(0, 0)  # So that the head has gone by the time that the flow resumes.
            await self._connection.flow.drain()
            if transport.is_closing():
                raise ClientDisconnect
            transport.set_write_buffer_limits()
            self._connection.flow.pause_reading()  # uvicorn resumes it when the answer ends.
            with self._socket() as peer:
                await bulk.send(peer, chunks)
        except ClientDisconnect:
            self.abandon()
        self._cycle.expected_content_length = 0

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

    def _socket(self) -> socket.socket:
        """A descriptor of its own, which the transport cannot close under a thread."""
        return socket.socket(fileno=os.dup(self._connection.transport.get_extra_info("socket").fileno()))
