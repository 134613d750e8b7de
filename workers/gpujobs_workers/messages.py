"""What the front end and a worker say to each other: MessagePack behind a length, over a Unix socket.

The front end sends one call and waits for its reply. Bulk data does not travel here: a call names shared buffers,
and carries the descriptors of those that the worker has not seen.
"""

import struct
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpujobs._check.plan import Outline, Plan
from gpujobs._errors import ERRORS, Error, Phase
from gpujobs._graph import Program, Signature
from gpujobs._records import Encoding, Unavailable

LENGTH = struct.Struct("<Q")

INLINE_BYTES = 64 * 1024
"""Up to this size, copying bytes through the socket is quicker than sharing them."""


class DeviceSpec(Struct, frozen=True, kw_only=True):
    """A device, as its backend found it."""

    backend: Literal["cuda", "opencl", "onnx", "numpy"]
    identity: str
    """Tells it from the backend's other devices, from one start to the next."""
    type: Literal["gpu", "cpu", "accelerator"]
    name: str
    uuid: str | None = None
    runtime_version: str
    total_bytes: int
    ops: frozenset[str]
    dtypes: frozenset[str]
    languages: frozenset[str] = frozenset()
    properties: dict[str, Any] = {}


class Message(Struct, array_like=True, tag=True):
    pass


class Discover(Message):
    backend: str


class Discovered(Message):
    devices: list[DeviceSpec]
    unavailable: list[Unavailable]


class Open(Message):
    """The first call to a worker. A converter has no device."""

    device: DeviceSpec | None


class Opened(Message):
    protections: list[str]


class Measure(Message):
    pass


class Measured(Message):
    free_bytes: int | None


class Build(Message):
    program: Program


class Built(Message):
    signature: Signature


class Run(Message):
    """Blocks: the body, the literals and, unless they are to come back inline, the outputs."""

    graph: bytes
    """Encoded, so that it is also the key to the schedule made for it."""


class Printed(Struct, array_like=True):
    step: int
    text: str


class Ran(Message):
    build_s: float
    printed: list[Printed]


class Check(Message):
    """Block: a request's body. The reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    signatures: dict[int, Signature]


class Checked(Message):
    outline: Outline
    plan: Plan | None


class Render(Message):
    """Block: a job's outputs. The reply's data is the JSON answer."""

    record: Any
    encoding: Encoding


class Rendered(Message):
    pass


class Failed(Message):
    code: str
    reason: str
    field: str | None
    step: int | None
    phase: Phase | None
    log: str | None
    fatal: bool
    """The worker can do no more."""

    @classmethod
    def from_error(cls, error: Error, *, fatal: bool = False) -> "Failed":
        return cls(error.code, error.reason, error.field, error.step, error.phase, error.log, fatal)

    def __post_init__(self) -> None:
        if self.code not in ERRORS:
            raise ValueError("unknown error code")

    def to_error(self) -> Error:
        return ERRORS[self.code](self.reason, field=self.field, step=self.step, phase=self.phase, log=self.log)


Request = Discover | Open | Measure | Build | Run | Check | Render
Result = Discovered | Opened | Measured | Built | Ran | Checked | Rendered | Failed


class Shared(Struct, array_like=True):
    """The first `size` bytes of a shared buffer."""

    id: int
    size: int
    reused: bool
    """Whether it comes from a pool, which makes it worth pinning."""


class Call(Message):
    request: Request
    blocks: list[bytes | Shared]


class Forget(Message):
    """Unmap these buffers. There is no reply."""

    ids: list[int]


class Reply(Message):
    """Large data is sent as a descriptor instead, by converters alone."""

    result: Result
    data: bytes


_encoder = msgspec.msgpack.Encoder()


def frame(message: Message) -> bytearray:
    framed = bytearray(LENGTH.size)
    _encoder.encode_into(message, framed, LENGTH.size)
    LENGTH.pack_into(framed, 0, len(framed) - LENGTH.size)
    return framed
