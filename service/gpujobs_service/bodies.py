"""Bodies into shared memory, and answers out of it."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpujobs._errors import RequestTimeout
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
    scope: Scope, receive: Receive, length: int, holdings: Holdings, check_size: Callable[[int], None], silence_s: float
) -> Block:
    """`length` is the Content-Length, or 0 if there is none."""
    check_size(length)
    exchange = Exchange.of(scope)
    if 0 < length <= INLINE_BYTES and (arrived := exchange.take_whole_body()) is not None:
        return arrived
    try:
        if length <= INLINE_BYTES or scope["scheme"] != "http":
            return holdings.adopt(await _receive_stream(receive, check_size, silence_s))
        buffer = holdings.take(length)
        await exchange.receive_into(buffer.view, silence_s)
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


async def send_chunks(exchange: Exchange, send: Send, headers: Mapping[bytes, str], chunks: Sequence[Chunk]) -> None:
    """Answer 200 without copying large chunks. When this returns, the memory behind them may be reused."""
    size = sum(map(len, chunks))
    fields = [(b"content-length", b"%d" % size), *[(name, value.encode()) for name, value in headers.items()]]
    await send({"type": "http.response.start", "status": 200, "headers": fields})
    if size <= INLINE_BYTES:
        await send({"type": "http.response.body", "body": b"".join(chunks)})
        return
    with exchange.unbuffered():
        for chunk in filter(None, chunks):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
