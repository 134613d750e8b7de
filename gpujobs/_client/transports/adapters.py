"""The adapters for an httpx transport that the caller supplies, for a proxy or for their own certificates."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from gpujobs._client.transports.base import (
    CONNECT_TIMEOUT_S,
    SMALL_BODY_BYTES,
    Endpoint,
    Request,
    Response,
    body_pieces,
)
from gpujobs._client.transports.buffers import BodyAllocator
from gpujobs._client.transports.progress import progress_bar


class HttpxAdapter:
    def __init__(self, transport: httpx.BaseTransport, endpoint: Endpoint, progress: bool | None) -> None:
        self._http = httpx.Client(base_url=endpoint.url, headers=endpoint.headers, transport=transport)
        self._progress = progress
        self._buffers = BodyAllocator()

    def send(self, request: Request) -> Response:
        outgoing = _build_request(self._http, request, self._progress)
        with _as_connection_error(), contextlib.closing(self._http.send(outgoing, stream=True)) as response:
            with contextlib.closing(_Download(response, self._buffers, self._progress)) as download:
                for piece in response.iter_bytes():
                    download.add(piece)
            return download.response()

    def close(self) -> None:
        self._http.close()


class AsyncHttpxAdapter:
    def __init__(self, transport: httpx.AsyncBaseTransport, endpoint: Endpoint, progress: bool | None) -> None:
        self._http = httpx.AsyncClient(base_url=endpoint.url, headers=endpoint.headers, transport=transport)
        self._progress = progress
        self._buffers = BodyAllocator()

    async def send(self, request: Request) -> Response:
        outgoing = _build_request(self._http, request, self._progress)
        with _as_connection_error():
            async with contextlib.aclosing(await self._http.send(outgoing, stream=True)) as response:
                with contextlib.closing(_Download(response, self._buffers, self._progress)) as download:
                    async for piece in response.aiter_bytes():
                        download.add(piece)
                return download.response()

    async def close(self) -> None:
        await self._http.aclose()


class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A request's body as a stream of views of it."""

    def __init__(self, request: Request, progress: bool | None) -> None:
        self.nbytes = sum(map(len, request.body))
        self._body = [b"".join(request.body)] if self.nbytes <= SMALL_BODY_BYTES else request.body
        self._on_sent = request.on_sent
        self._progress = progress

    def __iter__(self) -> Iterator[Any]:
        yield from body_pieces(self._body, self._progress)
        if self._on_sent:
            self._on_sent()

    async def __aiter__(self) -> AsyncIterator[Any]:
        for piece in self:
            yield piece


class _Download:
    """Collects a response's body in one writable buffer."""

    def __init__(self, response: httpx.Response, buffers: BodyAllocator, progress: bool | None) -> None:
        self._source = response
        self._filled = 0
        # A proxy may have compressed the body or sent it in chunks. Then the buffer has to grow as it arrives.
        has_length = "content-length" in response.headers and "content-encoding" not in response.headers
        self._body = buffers.take(int(response.headers["content-length"])) if has_length else bytearray()
        self._bar = progress_bar("receiving", len(self._body), progress)

    def add(self, piece: bytes) -> None:
        self._body[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)
        self._bar.update(len(piece))

    def close(self) -> None:
        self._bar.close()

    def response(self) -> Response:
        headers = {name.lower(): value for name, value in self._source.headers.raw}
        return Response(self._source.status_code, headers, memoryview(self._body)[: self._filled])


def _build_request(http: httpx.Client | httpx.AsyncClient, request: Request, progress: bool | None) -> httpx.Request:
    upload = _Upload(request, progress)
    headers = {**request.headers, "Content-Length": str(upload.nbytes)} if request.body else request.headers
    timeout = httpx.Timeout(request.timeout_s, connect=CONNECT_TIMEOUT_S)
    built = http.build_request(request.method, request.target, headers=headers, timeout=timeout)
    built.stream = upload
    return built


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except (httpx.TransportError, httpx.DecodingError) as error:
        raise ConnectionError(str(error) or type(error).__name__) from error
