"""Bodies on their way out and in, with a progress bar where that takes long."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import httpx
import numpy as np

from gpujobs._client.transport import READ_INTO
from gpujobs.core.dtypes import Array
from gpujobs.core.wire.answer import Chunk

_PIECE_BYTES = 1 << 20
_LARGEST_SPARE_BYTES = 256 << 20
_WORTH_A_BAR_BYTES = 4 << 20
_BAR_AFTER_S = 1


class UploadBody(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, chunks: Sequence[Chunk], *, progress: bool | None) -> None:
        self.nbytes = sum(map(len, chunks))
        self._chunks = [b"".join(chunks)] if self.nbytes <= 64 * 1024 else chunks
        self._progress = progress

    def __iter__(self) -> Iterator[Any]:
        with _bar("sending", self.nbytes, self._progress) as advance:
            for chunk in self._chunks:
                for start in range(0, len(chunk), _PIECE_BYTES):
                    yield (piece := memoryview(chunk)[start : start + _PIECE_BYTES])
                    advance(len(piece))

    async def __aiter__(self) -> AsyncIterator[Any]:
        for piece in self:
            yield piece


class Landing:
    """Memory for answers. Touching new memory takes about as long as receiving into it, so it holds on to one large
    buffer whose arrays have all been dropped."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=1)

    def take(self, nbytes: int) -> memoryview:
        if not _PIECE_BYTES <= nbytes <= _LARGEST_SPARE_BYTES:
            return np.empty(nbytes, np.uint8).data
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if not nbytes <= len(memory) <= 2 * nbytes:
            memory = np.empty(nbytes + 4096, np.uint8)  # The next answer's record may be a little longer.
        lent = np.frombuffer(memory.data, np.uint8, nbytes)
        weakref.finalize(lent, self._spare.append, memory)
        return lent.data


async def download(response: httpx.Response, landing: Landing, *, progress: bool | None) -> memoryview:
    """The whole body, in writable memory that is aligned for any dtype. It only suspends for an async response."""
    is_async = not isinstance(response.stream, httpx.SyncByteStream)
    if "content-length" not in response.headers or "content-encoding" in response.headers:  # A proxy's doing.
        return memoryview(bytearray(await response.aread() if is_async else response.read()))
    body, filled = landing.take(int(response.headers["content-length"])), 0
    with _bar("receiving", len(body), progress) as advance:

        def add(piece: bytes) -> None:
            nonlocal filled
            body[filled : (filled := filled + len(piece))] = piece
            advance(len(piece))

        if is_async:
            async for piece in response.aiter_bytes():
                add(piece)
        elif read_into := response.extensions.get(READ_INTO):
            while filled < len(body):
                filled += (count := read_into(body[filled : filled + _PIECE_BYTES]))
                advance(count)
        else:
            for piece in response.iter_bytes():
                add(piece)
    return body


@contextlib.contextmanager
def _bar(title: str, nbytes: int, progress: bool | None) -> Iterator[Callable[[int], object]]:
    if nbytes < _WORTH_A_BAR_BYTES or progress is False:
        yield lambda _: None
        return
    from tqdm import tqdm

    # A notebook's standard error is no terminal, but it does redraw a line.
    disable = None if progress is None and "ipykernel" not in type(sys.stderr).__module__ else False
    delay = 0 if progress else _BAR_AFTER_S
    with tqdm(desc=title, total=nbytes, unit="B", unit_scale=True, delay=delay, leave=False, disable=disable) as bar:
        yield bar.update
