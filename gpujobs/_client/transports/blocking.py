"""The default transport of `Client`: blocking sockets that send from, and receive into, arrays' own memory."""

import contextlib
import socket
import ssl
import weakref
from collections import deque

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


class SocketTransport:
    """A pool of connections to one service. It takes no lock, so a thread, a fork or a finaliser cannot block it."""

    def __init__(self, endpoint: Endpoint, progress: bool | None) -> None:
        self._endpoint = endpoint
        self._progress = progress
        self._buffers = BodyAllocator()
        self._idle: deque[_Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def send(self, request: Request) -> Response:
        connection = self._take_connection()
        try:
            if request.timeout_s != connection.timeout_s:
                connection.set_timeout(request.timeout_s)
            was_sent = self._write(connection.socket, request)
            if request.on_sent:
                request.on_sent()
            response = connection.read_response()
        except BaseException:
            connection.close()  # Hanging up is also what cancels a job after Ctrl-C.
            raise
        if was_sent and connection.reader.is_reusable:
            connection.keep_alive.mark_idle()
            self._idle.append(connection)
        else:
            connection.close()
        return response

    def close(self) -> None:
        _close_all(self._idle)

    def _take_connection(self) -> "_Connection":
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if connection.keep_alive.is_fresh():
                return connection
            connection.close()
        return _Connection(_connect(self._endpoint), ResponseReader(self._buffers, self._progress))

    def _write(self, sock: socket.socket, request: Request) -> bool:
        """Write a request, and return whether all of it left. The service may refuse it early, and hang up."""
        body_bytes = sum(map(len, request.body))
        head = self._endpoint.encode_head(request, body_bytes)
        try:
            if body_bytes <= SMALL_BODY_BYTES:
                sock.sendall(b"".join([head, *request.body]))
                return True
            sock.sendall(head)
            with contextlib.closing(body_pieces(request.body, self._progress)) as pieces:
                for piece in pieces:
                    sock.sendall(piece)
        except (ConnectionError, ssl.SSLEOFError):
            return False
        return True


class _Connection:
    def __init__(self, sock: socket.socket, reader: ResponseReader) -> None:
        self.socket = sock
        self.reader = reader
        self.keep_alive = KeepAlive(sock.fileno())
        self.timeout_s = sock.gettimeout()

    def set_timeout(self, timeout_s: float | None) -> None:
        self.socket.settimeout(timeout_s)
        self.timeout_s = timeout_s

    def read_response(self) -> Response:
        reader = self.reader
        while True:
            response = reader.advance(self.socket.recv_into(reader.space()))
            if response is not None:
                return response

    def close(self) -> None:
        self.reader.close()
        if not self.keep_alive.is_inherited():
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # Closing does not hang up while a forked child has a copy.
        self.socket.close()


def _connect(endpoint: Endpoint) -> socket.socket:
    sock = socket.create_connection((endpoint.host, endpoint.port), CONNECT_TIMEOUT_S)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return endpoint.tls.wrap_socket(sock, server_hostname=endpoint.host) if endpoint.tls else sock
    except BaseException:
        sock.close()
        raise


def _close_all(idle: deque[_Connection]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()
