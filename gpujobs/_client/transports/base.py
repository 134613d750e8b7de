"""The requests, responses and addresses that all transports share."""

import base64
import functools
import ssl
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, Protocol

import httpx

from gpujobs._client.transports.progress import progress_bar
from gpujobs.core.wire.answer import Chunk

CONNECT_TIMEOUT_S = 10
PIECE_BYTES = 1 << 20
"""How much of a large body is sent or received at a time."""
SMALL_BODY_BYTES = 64 * 1024
"""The size up to which copying a body is cheaper than another system call."""


class Request(NamedTuple):
    method: str
    target: str
    """The path and the query, already escaped."""
    headers: Mapping[str, str] = {}
    body: Sequence[Chunk] = ()
    timeout_s: float | None = None
    """How long to wait for the service. A job has its own limits, so by default there is none."""
    on_sent: Callable[[], None] | None = None
    """A blocking transport calls this once the body has left."""


class Response(NamedTuple):
    status: int
    headers: Mapping[bytes, bytes]
    """The headers, with their names in lower case."""
    body: memoryview
    """The body, in writable memory that is aligned for any dtype."""

    def has_type(self, media_type: str) -> bool:
        return self.headers.get(b"content-type", b"").startswith(media_type.encode())


class Transport(Protocol):
    def send(self, request: Request) -> Response: ...

    def close(self) -> None: ...


class AsyncTransport(Protocol):
    async def send(self, request: Request) -> Response: ...

    async def close(self) -> None: ...


class Endpoint:
    """A service's address, with the headers that go in every request to it."""

    def __init__(self, url: httpx.URL, key: str) -> None:
        self.url = url
        self.host = url.raw_host.decode()
        self.port = url.port or (443 if url.scheme == "https" else 80)
        self.headers = {"User-Agent": "gpujobs", "Accept-Encoding": "identity"}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self.headers["Authorization"] = f"Basic {credentials}"
        elif key:
            self.headers["Authorization"] = f"Bearer {key}"
        self._prefix = url.raw_path.decode().partition("?")[0].rstrip("/")
        headers = {"Host": url.netloc.decode(), **self.headers}
        self._header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    @functools.cached_property
    def tls(self) -> ssl.SSLContext | None:
        """The TLS settings, which trust the system's certificate store. None for plain HTTP."""
        if self.url.scheme != "https":
            return None
        context = ssl.create_default_context()
        if context.cert_store_stats()["x509"] or ssl.get_default_verify_paths().capath:
            return context
        return httpx.create_ssl_context()  # Some builds of Python find no store, and httpx ships Mozilla's.

    def encode_head(self, request: Request, body_bytes: int) -> bytes:
        head = f"{request.method} {self._prefix}{request.target} HTTP/1.1\r\n{self._header_lines}"
        for name, value in request.headers.items():
            head += f"{name}: {value}\r\n"
        if request.method in ("GET", "DELETE"):
            return f"{head}\r\n".encode()
        return f"{head}Content-Length: {body_bytes}\r\n\r\n".encode()


def body_pieces(body: Sequence[Chunk], progress: bool | None) -> Generator[memoryview, None, None]:
    """Yield a body in pieces that are views of it, and show the progress of sending them."""
    with progress_bar("sending", sum(map(len, body)), progress) as bar:
        for chunk in body:
            for start in range(0, len(chunk), PIECE_BYTES):
                piece = memoryview(chunk)[start : start + PIECE_BYTES]
                yield piece
                bar.update(len(piece))
