"""uvicorn's HTTP protocol, extended. This module and `exchange` are the only ones that lean on its internals.

ASGI takes longer than a small job does. So a job whose whole body has arrived goes straight from the parser to its
route's handler. Every other request, and every job that is large, chunked, slow or pipelined, is left to uvicorn.
"""

import asyncio
import contextlib
import functools
import json
import resource
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gpujobs.core.errors import HeadTooLarge
from gpujobs.core.records import problem
from gpujobs_service.http.direct import BodyReader, BufferedRequest, DirectRequest
from gpujobs_service.http.exchange import SCOPE_KEY, Exchange
from gpujobs_service.http.peers import peer_user

LONGEST_HEAD = 128 << 10
_MOST_CONNECTIONS = 16_384
_BODY_LAG_S = 0.05


class DirectRouter(Protocol):
    def __call__(self, exchange: Exchange, url: bytes) -> DirectRequest | None:
        """Take on a POST that needs nothing of ASGI, if this is one."""


class _DirectCycle:
    """As much of uvicorn's `RequestResponseCycle` as its protocol looks at."""

    response_started = response_complete = disconnected = False
    keep_alive = True
    message_event = asyncio.Event()


class Connection(HttpToolsProtocol):
    on_hang_up: Callable[[], object] | None = None
    admitted: Exchange | None = None
    """The latest request that was let in."""
    _direct: DirectRequest | None = None
    """A request for a handler, until its body is complete."""
    _reader: BodyReader | None = None
    _body_timer: asyncio.TimerHandle | None = None
    _task: asyncio.Task[None] | None = None
    _unparsed_bytes = 0
    """What has arrived since the parser last reached the end of a head, or some of a body."""

    def __init__(self, route_directly: DirectRouter, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._route_directly = route_directly
        self._idle_since = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return self._direct is None and (self.cycle is None or self.cycle.response_complete)

    @property
    def is_encrypted(self) -> bool:
        """If it is, no thread can read or write its socket."""
        return self.scheme == "https"

    @functools.cached_property
    def user(self) -> int | None:
        """The local user at the other end, if that can be told."""
        return peer_user(self.client, self.server) if self.client and self.server else None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_handler()
        if len(self.connections) > min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _MOST_CONNECTIONS):
            self._close_longest_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if self._direct:
            self._take_direct().give_up()
        if self.pipeline and self.admitted:  # uvicorn tells only the last request, and not the one being answered.
            self.admitted.cycle.disconnected = True
            self.admitted.cycle.message_event.set()
        if self.on_hang_up:
            self.on_hang_up()

    def data_received(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                break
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
        if self._direct and not self._body_timer:  # Most clients send the head by itself.
            self._body_timer = self.loop.call_later(_BODY_LAG_S, self._leave_to_uvicorn)
            if isinstance(self._direct, BufferedRequest) and not self.is_encrypted:
                self._reader = BodyReader(self._direct, self, self._finish_reading)
                self.transport.set_protocol(self._reader)
        elif self._unparsed_bytes > LONGEST_HEAD:
            self._refuse_head()
        return None

    def on_message_begin(self) -> None:
        self.url = b""
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        parser = self.parser
        if parser.should_upgrade():
            return
        exchange = Exchange(self, None, self.headers)
        is_plain = parser.get_method() == b"POST" and b"expect" not in exchange.headers and self.is_idle
        if is_plain and (direct := self._route_directly(exchange, self.url)):
            cycle = exchange.cycle = _DirectCycle()
            if not parser.should_keep_alive() or parser.get_http_version() == "1.0":
                cycle.keep_alive = False
            self._direct = direct
        else:
            self._start_asgi(exchange)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if self._direct:
            self._direct.add(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if self._direct:
            self.cycle = self._direct.exchange.cycle
            self._task = self.loop.create_task(self._take_direct().handle())
        elif not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """Unlike uvicorn's, this does not stop to set the idle timer anew."""
        self._idle_since = time.monotonic()
        self.on_hang_up = None
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def timeout_keep_alive_handler(self) -> None:
        """The limit on idling runs from the start, or from an answer, until the next request's head is complete."""
        left_s = self.timeout_keep_alive - (time.monotonic() - self._idle_since if self.is_idle else 0)
        if left_s > 0:
            self.timeout_keep_alive_task = self.loop.call_later(left_s, self.timeout_keep_alive_handler)
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._leave_to_uvicorn()
        super().shutdown()
        if self.is_encrypted and self.is_idle and (own := self.transport.get_extra_info("socket")):
            with contextlib.suppress(OSError), own.dup() as peer:
                peer.shutdown(socket.SHUT_RD)  # TLS would wait 30 s for a goodbye from a caller who is not listening.

    def reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def _take_direct(self) -> DirectRequest:
        direct, self._direct = self._direct, None
        assert direct
        if self._body_timer:
            self._body_timer.cancel()
            self._body_timer = None
        if self._reader and not self.transport.is_closing():
            self.transport.set_protocol(self)
        self._reader = None
        return direct

    def _finish_reading(self) -> None:
        self.reset_parser()
        self.on_message_complete()

    def _leave_to_uvicorn(self) -> None:
        """The ASGI route has the limits for a body that is slow to come."""
        if self._direct:
            reader, direct = self._reader, self._take_direct()
            body = direct.give_up()
            parsed = reader.start if reader else len(body)
            self._start_asgi(direct.exchange)
            super().on_body(body[:parsed])
            self.parser.feed_data(body[parsed:])

    def _start_asgi(self, exchange: Exchange) -> None:
        url = self.url
        super().on_message_begin()
        self.url = url
        self.expect_100_continue = exchange.headers.get(b"expect", b"").lower() == b"100-continue"
        self.headers += exchange.fields
        super().on_headers_complete()
        scope = cast(Scope, self.scope)
        scope[SCOPE_KEY] = exchange
        exchange.cycle = self.cycle
        exchange.is_head = scope["method"] == "HEAD"
        exchange.path = scope["path"]
        exchange.query = str(scope["query_string"], "utf-8", "replace")

    def _refuse_head(self) -> None:
        if self.is_idle:
            error = HeadTooLarge(f"the request's line and headers are longer than {LONGEST_HEAD:,} bytes")
            body = json.dumps(problem(error)).encode()
            fields = b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(
                body
            )
            self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[error.status], fields, body))
        self.transport.close()

    def _close_longest_idle(self) -> None:
        """Leave descriptors for arrays, buffers and new callers. Several go at once, so that this is rarely needed."""
        idle = [other for other in self.connections if isinstance(other, Connection) and other.is_idle]
        idle.sort(key=lambda other: other._idle_since)
        for other in idle[: len(self.connections) // 16 + 1]:
            if other is not self:
                other.transport.close()
