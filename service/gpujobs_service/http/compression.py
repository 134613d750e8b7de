"""Request bodies in gzip or deflate."""

import asyncio
import os
import zlib
from collections.abc import Callable

from gpujobs.core.errors import MalformedRequest, UnsupportedMediaType, brief
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory.buffers import Block, Buffer, ResourceScope, new_memfd, view_of

_EITHER_HEADER = zlib.MAX_WBITS | 32
_TURN_BYTES = 4 << 20


def read_encoding(header: bytes) -> str:
    if (encoding := header.decode("latin-1").strip().lower()) not in ("identity", "gzip", "deflate"):
        raise UnsupportedMediaType(f"the Content-Encoding is {brief(encoding)}; use gzip, deflate or none")
    return encoding


async def decompress(body: Block, encoding: str, check_size: Callable[[int], None], resources: ResourceScope) -> Block:
    """A little at a time, since a megabyte can stand for a gigabyte."""
    stream, unread, nbytes = zlib.decompressobj(_EITHER_HEADER), view_of(body), 0
    with os.fdopen(new_memfd("body"), "wb") as file:

        def turn(piece: memoryview) -> int:
            try:
                return file.write(stream.decompress(piece, _TURN_BYTES))
            except zlib.error as error:
                raise MalformedRequest(f"the body is not {encoding}: {error}") from None

        while not stream.eof:
            await resources.account.admit(_TURN_BYTES)
            count = await asyncio.to_thread(turn, piece := unread[:_TURN_BYTES])
            resources.account.refund(_TURN_BYTES - count)
            check_size(nbytes := nbytes + count)
            if not (count or piece or stream.eof):
                raise MalformedRequest(f"the body's {encoding} stream is cut short")
            unread = unread[len(piece) - len(stream.unused_data if stream.eof else stream.unconsumed_tail) :]
        if unread:
            raise MalformedRequest(f"{len(unread):,} bytes follow the body's {encoding} stream")
        file.flush()
        if nbytes <= INLINE_BYTES:
            return os.pread(file.fileno(), nbytes, 0)
        return resources.adopt(Buffer(os.dup(file.fileno())))
