"""What the front end asks of a worker, and what the worker answers."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from gpujobs.core.check.plan import JobSpec, Plan, ProgramRequest, Resolved
from gpujobs.core.errors import ERRORS, Error, Phase
from gpujobs.core.graph import Input, TensorType
from gpujobs.core.inference import InferenceCall, InferenceResult
from gpujobs.core.models import Interface, Shapes, Text
from gpujobs.core.options import JobOptions
from gpujobs.core.programs import Contents, Program
from gpujobs.core.records import Encoding, Unavailable
from gpujobs_workers.devices.spec import DeviceSpec

LONGEST_BINARY = 48 << 20

Duration = Annotated[float, Meta(ge=0, le=1e12)]


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Discover(Message):
    backend: str


class Discovered(Message):
    devices: list[DeviceSpec]
    unavailable: list[Unavailable]
    protections: list[str] = []
    """Those that this host could put on the worker that asked."""


class Open(Message):
    """The first call to a worker, but for a `Discover`. A converter or a monitor has no device."""

    device: DeviceSpec | None
    model_cache_bytes: int


class Opened(Message):
    protections: list[str]


class Measure(Message):
    pass


class Measured(Message):
    free_bytes: int | None


class TryKernel(Message):
    """Build and run a small kernel, if the device runs any."""


class KernelRan(Message):
    pass


class ReadTelemetry(Message):
    uuids: list[str]


class TelemetryReadings(Message):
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
    is_batched: bool
    """Whether jobs are to be joined, so that the model has to keep its rows apart."""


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


class KeepRef(Struct, array_like=True):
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
    keeping: list[KeepRef] = []
    builds: list[BuildRef] = []
    models: list[int] = []
    """Their handles."""
    job: str = ""
    """Its id, by which a later plan of the same job finds the results of models that have run."""


class Printed(Struct, array_like=True):
    step: int
    text: str


class StepTiming(Struct, array_like=True):
    step: int
    median_ms: Duration
    min_ms: Duration
    max_ms: Duration
    count: int
    alone: bool


class RunResult(Message):
    build_s: Duration
    printed: list[Printed]
    timed: list[StepTiming]
    reshaped: tuple[Text, Shapes] | None = None
    """The path of the step that the run failed at, if that was for its outputs having these shapes."""


class HoldDevice(Message):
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
    resolved: Resolved
    stored: dict[str, TensorType | None] | None
    """None asks which arrays the job mentions, if it mentions any."""


class CheckedJob(Message):
    array_ids: list[str]
    options: JobOptions
    spec: JobSpec | None = None
    """None if the types of those arrays are needed first."""
    plan: Plan | None = None


class CheckArray(Message):
    """Block: a request's body. The reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    extending: TensorType | None


class CheckedArray(Message):
    stored: TensorType
    sent: TensorType
    source: Input


class CheckProgram(Message):
    """Block: a request's body."""

    content_type: str
    query: str
    limits: dict[str, Any]


class CheckedProgram(Message):
    posted: ProgramRequest


class CheckInference(Message):
    """Block: the body of a request to `/v2`. The reply's data is the literals."""

    model: str
    json_bytes: int
    limits: dict[str, Any]


class CheckedInference(Message):
    asked: InferenceCall


class RenderInference(Message):
    """Block: a job's outputs. The reply is `Rendered`."""

    answer: InferenceResult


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
    ran: RunResult | None = None

    @classmethod
    def from_error(cls, error: Error, *, fatal: bool = False, ran: RunResult | None = None) -> "Failed":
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
    | TryKernel
    | ReadTelemetry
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
    | KernelRan
    | TelemetryReadings
    | Built
    | Loaded
    | RunResult
    | HoldDevice
    | CheckedJob
    | CheckedArray
    | CheckedProgram
    | CheckedInference
    | Rendered
    | Failed
)
R = TypeVar("R", bound=Message)
"""The result that a call expects."""
