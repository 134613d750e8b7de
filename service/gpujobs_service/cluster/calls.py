"""What the front end asks of a node, and what the node answers. Arrays and files go by the front end's numbers."""

from typing import Any

from msgspec import Struct

from gpujobs.core.check.plan import Plan
from gpujobs.core.records import Unavailable
from gpujobs_workers.devices.device import Condition
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Build, BuildRef, Built, Failed, Loaded, Message
from gpujobs_workers.scheduling.call import CallContext

Locations = dict[int, list[str]]
"""The ids of the devices that have each of some arrays."""


class Hello(Message):
    settings: dict[str, Any]
    is_shared: bool


class Find(Message):
    pass


class Found(Message):
    devices: list[DeviceSpec]
    unavailable: list[Unavailable]


class Start(Message):
    """The reply is a `Status`, once each device's first worker has started or been given up on."""

    devices: dict[str, DeviceSpec]


class Heartbeat(Message):
    """A node that does not answer this in time is lost."""

    cancelled: list[int]
    is_thorough: bool


class Status(Message):
    conditions: dict[str, Condition]
    moved: Locations
    log: list[tuple[int, str, dict[str, Any]]]
    """Since the last time: each line's level, message and fields."""


class Stop(Message):
    pass


class Probe(Message):
    device: str
    unless_at_work: bool


class ProbeConfined(Message):
    device: str


class Compile(Message):
    device: str
    build: Build


class LoadModel(Message):
    device: str
    file: int
    is_batched: bool


class RunJob(Message):
    """Cargo: the body and the literals. The reply's is the outputs."""

    device: str
    plan: Plan
    arrays: list[tuple[int, int]]
    """Each with the bytes of it that the job reads."""
    kept: list[int]
    job: str
    builds: list[tuple[BuildRef, int]]
    models: list[int]
    plan_id: int | None
    """The same for all jobs that take equally long. None if the job has to run alone."""


class JobDone(Message):
    moved: Locations


class Write(Message):
    """Cargo: these bytes of the array; or, if it `pulls`, the node whose array of that number has them."""

    array: int
    start: int
    end: int
    whole_bytes: int
    pulls: int | None = None


class Read(Message):
    """The reply's cargo is these bytes."""

    array: int
    start: int
    end: int


class Place(Message):
    device: str
    array: int


class Placed(Message):
    devices: list[str]


class PutFile(Message):
    """Cargo: a model, or a built program."""

    file: int


class Done(Message):
    pass


class RunBatch(Message):
    """Small jobs, each with its body and literals. They share one call, since Ray takes longer than they do."""

    jobs: list[tuple["NodeCall", list[bytes]]]


class BatchDone(Message):
    replies: list[tuple["NodeReply", bytes]]


Request = (
    Hello
    | Find
    | Start
    | Heartbeat
    | Stop
    | Probe
    | ProbeConfined
    | Compile
    | LoadModel
    | RunJob
    | RunBatch
    | Write
    | Read
    | Place
    | PutFile
)
Result = Found | Status | Built | Loaded | JobDone | BatchDone | Placed | Done | Failed


class NodeCall(Struct, array_like=True):
    request: Request
    id: int | None = None
    """The number by which it can be cancelled."""
    context: CallContext | None = None
    forgotten: list[int] = []
    """Arrays and files that no call will name again."""


class NodeReply(Struct, array_like=True):
    result: Result
    context: CallContext | None
    """The call's, with the time that the node has added."""
