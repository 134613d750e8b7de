"""The parsing of HTTP responses, which the blocking and the asyncio transports share. It does no I/O."""

import httptools
import httpx

from gpujobs._client.transports.base import PIECE_BYTES, SMALL_BODY_BYTES, Response
from gpujobs._client.transports.buffers import BodyAllocator
from gpujobs._client.transports.progress import HIDDEN_BAR, progress_bar

_LONGEST_HEAD_BYTES = 1 << 20


class ResponseReader:
    """Reads the responses on one connection. Receive into `space()`, then call `advance`, until it returns a response.

    A body of known length that does not arrive with its head bypasses the parser, so that it is not copied.
    """

    def __init__(self, buffers: BodyAllocator, progress: bool | None) -> None:
        self.is_reusable = False
        """Whether the connection can carry another request after the last response."""
        self._buffers = buffers
        self._progress = progress
        self._parser = httptools.HttpResponseParser(self)
        self._input = memoryview(bytearray(SMALL_BODY_BYTES))
        self._response: Response | None = None
        self._status = 0
        """The status of the response that is arriving. It is 0 until the head is complete."""
        self._head_bytes = 0
        self._headers: dict[bytes, bytes] = {}
        self._parsed_body = bytearray()
        self._direct_body: memoryview | None = None
        self._filled = 0
        self._bar = HIDDEN_BAR

    def space(self) -> memoryview:
        """Return the memory that the next bytes belong in."""
        if self._direct_body is None:
            return self._input
        return self._direct_body[self._filled : self._filled + PIECE_BYTES]

    def advance(self, count: int) -> Response | None:
        """Take `count` bytes from `space()`, where 0 is the end of the stream. Return the response once it is whole."""
        if not count:
            return self._end_of_stream()
        if self._direct_body is not None:
            return self._advance_direct_body(self._direct_body, count)
        try:
            self._parser.feed_data(self._input[:count])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.is_reusable = False
            if self._response is None:
                raise ConnectionError(f"the answer is not valid HTTP: {error}") from None
        if (response := self._response) is not None:
            self._response = None
            return _decompressed(response) if b"content-encoding" in response.headers else response
        if not self._status:
            self._head_bytes += count
            if self._head_bytes > _LONGEST_HEAD_BYTES:
                raise ConnectionError("the answer's headers do not end")
        elif b"content-length" in self._headers:
            self._start_direct_body(int(self._headers[b"content-length"]))
        return None

    def close(self) -> None:
        """Drop a response that will not be finished."""
        self._bar.close()
        self._direct_body = None

    def _start_direct_body(self, nbytes: int) -> None:
        self._direct_body = self._buffers.take(nbytes)
        self._filled = len(self._parsed_body)
        self._direct_body[: self._filled] = self._parsed_body
        self._bar = progress_bar("receiving", nbytes, self._progress)
        self._bar.update(self._filled)
        self._parser = httptools.HttpResponseParser(self)  # The old parser would still expect this body.

    def _advance_direct_body(self, body: memoryview, count: int) -> Response | None:
        self._filled += count
        self._bar.update(count)
        if self._filled < len(body):
            return None
        self.close()
        return _decompressed(self._finish(body))

    def _end_of_stream(self) -> Response:
        self.is_reusable = False
        if not self._status:
            raise ConnectionError("the connection was closed")
        if b"content-length" in self._headers or b"transfer-encoding" in self._headers:
            raise ConnectionError("the answer was cut short")
        return _decompressed(self._finish(memoryview(self._parsed_body)))

    def _finish(self, body: memoryview) -> Response:
        response = Response(self._status, self._headers, body)
        self._status = self._head_bytes = 0
        self._headers = {}
        self._parsed_body = bytearray()
        return response

    # httptools calls the methods below.

    def on_message_begin(self) -> None:
        self.is_reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self.is_reusable = self._response is None and self._parser.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        self._parsed_body += piece

    def on_message_complete(self) -> None:
        response = self._finish(memoryview(self._parsed_body))
        if response.status >= 200 and self._response is None:  # A status below 200 precedes the real response.
            self._response = response


def _decompressed(response: Response) -> Response:
    """Undo any compression, which a proxy may apply although the client asks for none."""
    if not (encoding := response.headers.get(b"content-encoding")):
        return response
    try:
        decoded = httpx.Response(200, headers={b"content-encoding": encoding}, content=bytes(response.body))
    except httpx.DecodingError as error:
        raise ConnectionError(f"the answer cannot be decompressed: {error}") from None
    return response._replace(body=memoryview(bytearray(decoded.content)))
