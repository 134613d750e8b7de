"""How messages travel: as MessagePack behind a length, over a Unix socket.

The front end sends one call and waits for its reply. Bulk data does not travel here: a call names
handles, whose descriptors the worker adopts when it first needs them.
"""

import struct

import msgspec
from msgspec import Struct

from gpujobs_workers.ipc.messages import Message, Request, Result

LENGTH = struct.Struct("<Q")

FDS_IN_MESSAGE = 250

INLINE_BYTES = 64 * 1024
"""Up to this size, copying bytes through the socket is quicker than sharing them."""


class Shared(Struct, array_like=True):
    """Bytes of a file that the worker has adopted."""

    id: int
    start: int
    size: int
    writable: bool
    reused: bool
    """Whether it comes from a pool, which makes it worth pinning."""


class CallFrame(Message):
    request: Request
    blocks: list[bytes | Shared]


class Adopt(Message):
    """The descriptors that come with this message are these handles'. There is no reply."""

    ids: list[int]


class Forget(Message):
    """Let go of these handles. There is no reply."""

    ids: list[int]


class ReplyFrame(Message):
    result: Result
    data: bytes | None
    """None if it is large, and in the last descriptor that comes with the reply."""


_encoder = msgspec.msgpack.Encoder()


def frame(message: Message) -> bytearray:
    framed = bytearray(LENGTH.size)
    _encoder.encode_into(message, framed, LENGTH.size)
    LENGTH.pack_into(framed, 0, len(framed) - LENGTH.size)
    return framed
