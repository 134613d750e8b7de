"""Bodies into shared memory, and answers out of it."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gpujobs._errors import RequestTimeout, UnsupportedMediaType, brief
from gpujobs._wire.answer import Chunk
from gpujobs_service.connection import Exchange
from gpujobs_workers.buffers import Block, Buffer, BufferPool, new_memfd, release
from gpujobs_workers.messages import INLINE_BYTES


class Holdings:
    """The blocks that one request uses, to be released together."""

    def __init__(self, pool: BufferPool, owner: str) -> None:
        self.owner = owner
        self._pool = pool
        self._blocks: list[Block] = []

    def take(self, size: int) -> Buffer:
        buffer = self._pool.take(self.owner, size)
        self._blocks.append(buffer)
        return buffer

    def adopt(self, block: Block) -> Block:
        self._blocks.append(block)
        return block

    def release(self, but: Block | None = None) -> None:
        for block in self._blocks:
            if block is not but:
                release(block)
        self._blocks = [block for block in self._blocks if block is but]


async def receive_body(
    request: Request, holdings: Holdings, check_size: Callable[[int], None], silence_s: float
) -> Block:
    headers = request.headers
    if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
        raise UnsupportedMediaType(f"the Content-Encoding is {brief(encoding)}; send the body uncompressed")
    length = int(headers.get("content-length", 0))
    check_size(length)
    try:
        if length <= INLINE_BYTES or request.scope["scheme"] != "http":
            return holdings.adopt(await _receive_stream(request.receive, check_size, silence_s))
        buffer = holdings.take(length)
        await Exchange.of(request.scope).receive_into(buffer.view, silence_s)
    except TimeoutError:
        raise RequestTimeout(f"no more of the body came for {silence_s:g} s, the limit body_timeout_s") from None
    return buffer


async def _receive_stream(receive: Receive, check_size: Callable[[int], None], silence_s: float) -> Block:
    """The ordinary way, for small bodies and for those whose length is not known in advance."""
    pending, size, file = b"", 0, None
    with contextlib.ExitStack() as stack:
        more = True
        while more:
            async with asyncio.timeout(silence_s):
                message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            more = message["more_body"]
            pending += message["body"]
            check_size(size := size + len(message["body"]))
            if size > INLINE_BYTES:
                file = file or stack.enter_context(os.fdopen(new_memfd("body"), "wb"))
                file.write(pending)
                pending = b""
        if file is None:
            return pending
        file.flush()
        return Buffer(os.dup(file.fileno()))


class Answer(Response):
    """Sends views of shared memory without copying them, and releases the holdings afterwards."""

    def __init__(self, chunks: Sequence[Chunk], media: str, headers: Mapping[str, str], holdings: Holdings) -> None:
        self._chunks = list(chunks)
        self._size = sum(map(len, chunks))
        self._holdings = holdings
        super().__init__(headers={**headers, "content-length": str(self._size)}, media_type=media)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if self._size <= INLINE_BYTES:
                await send({"type": "http.response.body", "body": b"".join(self._chunks)})
                return
            with Exchange.of(scope).unbuffered():
                for chunk in filter(None, self._chunks):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await send({"type": "http.response.body", "body": b""})
        finally:
            self._chunks.clear()
            self._holdings.release()
