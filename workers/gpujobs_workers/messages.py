"""What the front end and a worker say to each other: MessagePack behind a length, over a Unix socket.

The front end sends one call and waits for its reply. Bulk data does not travel here: a call names
handles, whose descriptors the worker adopts when it first needs them.
"""

import struct
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gpujobs._check.plan import Known, Outline, Plan, Posted
from gpujobs._errors import ERRORS, Error, Phase
from gpujobs._graph import Input, Type
from gpujobs._models import Answered, Asked, Interface, Shapes, Text
from gpujobs._programs import Contents, Program
from gpujobs._records import Encoding, Unavailable

LENGTH = struct.Struct("<Q")

FDS_IN_MESSAGE = 250

INLINE_BYTES = 64 * 1024
"""Up to this size, copying bytes through the socket is quicker than sharing them."""

LONGEST_BINARY = 48 << 20

Duration = Annotated[float, Meta(ge=0, le=1e12)]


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
    no_models: str | None = None
    """Why it lacks the op `onnx`, if its backend can have that."""
    shares_memory: bool = False
    """Whether its memory can be passed between processes as a descriptor."""
    properties: dict[str, Any] = {}

    @property
    def runs_users_code(self) -> bool:
        return bool(self.languages) or "onnx" in self.ops

    @property
    def is_nvidia(self) -> bool:
        return self.backend == "cuda" or "NVIDIA" in self.properties.get("platform", "")


class Message(Struct, array_like=True, tag=True):
    pass


class Discover(Message):
    backend: str


class Discovered(Message):
    devices: list[DeviceSpec]
    unavailable: list[Unavailable]
    protections: list[str] = []
    """Those that this host could put on the worker that asked."""


class Open(Message):
    """The first call to a worker. A converter or a monitor has no device."""

    device: DeviceSpec | None
    model_cache_bytes: int


class Opened(Message):
    protections: list[str]


class Measure(Message):
    pass


class Measured(Message):
    free_bytes: int | None


class Sense(Message):
    uuids: list[str]


class Sensed(Message):
    cards: dict[str, dict[str, Any]]


class Build(Message):
    program: Program
    names: tuple[str, ...]
    """Of kernels that it has to have, such as a template's instances."""


class Built(Message):
    contents: Contents
    binary: bytes


class Load(Message):
    """Block: a model, whose handle this is."""

    model: int


class Loaded(Message):
    interface: Interface


class BuildRef(Struct, frozen=True, array_like=True):
    key: str
    has_variables: bool


class ArrayRef(Struct, array_like=True):
    """A stored array. If the worker does not have the `copy` yet, it maps it if it is `shared`, and else makes it."""

    nbytes: int
    copy: int | None = None
    shared: bool = False


class Keeping(Struct, array_like=True):
    """What becomes of a kept value: it follows the outputs to the host, or stays on the device as a `copy`, or both."""

    to_host: bool
    copy: int | None = None
    shared: bool = False
    """Whether the copy's descriptor comes with the reply."""


class Run(Message):
    """Blocks: the outputs (empty if they are to come inline), the body, the literals, each host array, each build,
    each model."""

    graph: bytes
    """Encoded, so that it is also the key to the schedule made for it."""
    arrays: list[ArrayRef] = []
    keeping: list[Keeping] = []
    builds: list[BuildRef] = []
    models: list[int] = []
    """Their handles."""
    job: str = ""
    """Its id, by which a later plan of the same job finds the results of models that have run."""


class Printed(Struct, array_like=True):
    step: int
    text: str


class Timed(Struct, array_like=True):
    step: int
    median_ms: Duration
    min_ms: Duration
    max_ms: Duration
    count: int
    alone: bool


class Ran(Message):
    build_s: Duration
    printed: list[Printed]
    timed: list[Timed]
    reshaped: tuple[Text, Shapes] | None = None
    """The path of the step that the run failed at, if that was for its outputs having these shapes."""


class Holding(Message):
    """In the middle of a run: the worker wants the card to itself, or no longer does. It waits for `Proceed`."""

    wanted: bool


class Proceed(Message):
    seconds: float = 0
    alone: bool = False


class Check(Message):
    """Block: a request's body. The reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    known: Known
    stored: dict[str, Type | None] | None
    """None asks which arrays the job mentions, if it mentions any."""


class Checked(Message):
    outline: Outline | None
    plan: Plan | None
    array_ids: frozenset[str] = frozenset()


class CheckArray(Message):
    """Block: a request's body. The reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    extending: Type | None


class CheckedArray(Message):
    stored: Type
    sent: Type
    source: Input


class CheckProgram(Message):
    """Block: a request's body."""

    content_type: str
    query: str
    limits: dict[str, Any]


class CheckedProgram(Message):
    posted: Posted


class CheckInference(Message):
    """Block: the body of a request to `/v2`. The reply's data is the literals."""

    model: str
    json_bytes: int
    limits: dict[str, Any]


class CheckedInference(Message):
    asked: Asked


class RenderInference(Message):
    """Block: a job's outputs. The reply is `Rendered`."""

    answer: Answered


class Render(Message):
    """Block: a job's outputs, or an array. The reply's data is the JSON answer."""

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
    ran: Ran | None = None

    @classmethod
    def from_error(cls, error: Error, *, fatal: bool = False, ran: Ran | None = None) -> "Failed":
        return cls(error.code, error.reason, error.field, error.step, error.phase, error.log, fatal, ran)

    def __post_init__(self) -> None:
        if self.code not in ERRORS:
            raise ValueError("unknown error code")

    def to_error(self) -> Error:
        return ERRORS[self.code](self.reason, field=self.field, step=self.step, phase=self.phase, log=self.log)


Request = (
    Discover
    | Open
    | Measure
    | Sense
    | Build
    | Load
    | Run
    | Proceed
    | Check
    | CheckArray
    | CheckProgram
    | CheckInference
    | Render
    | RenderInference
)
Result = (
    Discovered
    | Opened
    | Measured
    | Sensed
    | Built
    | Loaded
    | Ran
    | Holding
    | Checked
    | CheckedArray
    | CheckedProgram
    | CheckedInference
    | Rendered
    | Failed
)


class Shared(Struct, array_like=True):
    """Bytes of a file that the worker has adopted."""

    id: int
    start: int
    size: int
    writable: bool
    reused: bool
    """Whether it comes from a pool, which makes it worth pinning."""


class Call(Message):
    request: Request
    blocks: list[bytes | Shared]


class Adopt(Message):
    """The descriptors that come with this message are these handles'. There is no reply."""

    ids: list[int]


class Forget(Message):
    """Let go of these handles. There is no reply."""

    ids: list[int]


class Reply(Message):
    result: Result
    data: bytes | None
    """None if it is large, and in the last descriptor that comes with the reply."""


_encoder = msgspec.msgpack.Encoder()


def frame(message: Message) -> bytearray:
    framed = bytearray(LENGTH.size)
    _encoder.encode_into(message, framed, LENGTH.size)
    LENGTH.pack_into(framed, 0, len(framed) - LENGTH.size)
    return framed
