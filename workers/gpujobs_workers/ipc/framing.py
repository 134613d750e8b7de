"""How messages travel: as frames of MessagePack behind a length, over a Unix socket.

A frame holds several calls or several replies, and replies come in the order of their calls. Bulk data does not travel
here: a call names handles, whose descriptors the worker adopts when it first needs them.
"""

import struct

import msgspec
from msgspec import Struct

from gpujobs_workers.ipc.messages import Message, Request, Result

LENGTH = struct.Struct("<Q")

FDS_IN_MESSAGE = 250

INLINE_BYTES = 64 * 1024
"""Up to this size, copying bytes through the socket is quicker than sharing them."""


class Shared(Struct, array_like=True, gc=False):
    """A byte range of a file whose descriptor the worker has adopted."""

    id: int
    start: int
    size: int
    writable: bool
    reused: bool
    """Whether it comes from a pool, which makes it worth pinning."""


class SentCall(Struct, array_like=True, gc=False):
    number: int
    """The worker notes this in its transcript when it starts the call."""
    request: Request
    blocks: list[bytes | Shared]


class SentReply(Struct, array_like=True, gc=False):
    result: Result
    data: bytes | None
    """The reply's data. It is None if the data is large, and is then in the frame's last descriptor."""


class Calls(Message):
    calls: list[SentCall]


class Adopt(Message):
    """The descriptors that come with this frame belong to these handles. There is no reply."""

    ids: list[int]


class Forget(Message):
    """The worker may release these handles once it has finished the earlier calls. There is no reply."""

    ids: list[int]


_encoder = msgspec.msgpack.Encoder()


def frame(content: object, encoder: msgspec.msgpack.Encoder = _encoder) -> bytes:
    encoded = encoder.encode(content)
    return LENGTH.pack(len(encoded)) + encoded
