"""What the front end asks of a worker, and what the worker answers."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from gpujobs.core.check.plan import Answer, JobSpec, Plan, ProgramRequest, Resolved
from gpujobs.core.errors import ERRORS, Error, Phase
from gpujobs.core.graph import Input, TensorType
from gpujobs.core.inference import InferenceCall, InferenceResult
from gpujobs.core.models import Interface, Shapes
from gpujobs.core.options import JobOptions
from gpujobs.core.profiles import Profile
from gpujobs.core.programs import Contents, Listing, Program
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
    """The protections that this host can apply to a confined worker."""


class Open(Message):
    """The first call to a worker, apart from `Discover`. A converter, a compiler or a monitor has no device."""

    device: DeviceSpec | None
    kernel_cache: tuple[str, int] | None = None
    """The folder for generated kernels, and the most bytes that it may hold. A confined worker is not told."""
    expects_models: bool = False
    """Whether a confined worker is to start ONNX Runtime now, before anyone waits for that."""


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
    """The names of the kernels that the build must contain, such as a template's instances."""
    arch: str | None = None
    """What a compiler worker is to build for, such as `sm_90`. A device's worker builds for its device."""
    listing: Listing | None = None
    """Asks a compiler worker for this text in place of the binary."""


class Built(Message):
    contents: Contents
    binary: bytes


class Load(Message):
    """Load a model. The call's block is the model's file, and `model` is its handle."""

    model: int
    is_batched: bool
    """Whether jobs are to be joined, so that the model has to keep its rows apart."""
    tf32: bool


class Loaded(Message):
    interface: Interface


class BuildRef(Struct, frozen=True, array_like=True):
    key: str
    has_variables: bool


class ArrayRef(Struct, array_like=True):
    """A stored array. A worker that lacks the `copy` maps it if it is `shared`, and otherwise makes it."""

    nbytes: int
    copy: int | None = None
    shared: bool = False


class KeepRef(Struct, array_like=True):
    """Where a kept value goes: to the host after the outputs, into a `copy` on the device, or both."""

    to_host: bool
    copy: int | None = None
    shared: bool = False
    """Whether the copy's descriptor comes with the reply."""


class Piece(Struct, array_like=True, gc=False):
    """The `size` bytes at `at` in a body, which are at `start` in a block of their own."""

    at: int
    start: int
    size: int


class Run(Message):
    """Run a graph.

    The call's blocks are the outputs (empty if they are returned inline), the body, the literals, each host array, each
    piece's block, each build and each model.
    """

    graph: bytes
    """The encoded graph, which is also the key to the worker's cache of schedules."""
    arrays: list[ArrayRef] = []
    keeping: list[KeepRef] = []
    builds: list[BuildRef] = []
    models: list[int] = []
    """The handles of the job's models."""
    job: str = ""
    """The job's id. The segment after a cut uses it to find the results of the model that the cut is at."""
    resumes: bool = False
    """Whether this worker ran the segment before. If not, any results that it has of the job are another cut's."""
    pieces: list[Piece] = []
    """If there are any, they stand for the body. So a batch's large inputs are read from its jobs' own requests."""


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


class Analysis(Struct, array_like=True):
    """What sanitizing or profiling a step has to say."""

    step: int
    sanitized_by: Annotated[str, Meta(max_length=64)] | None = None
    profile: Profile | None = None


class RunResult(Message):
    build_s: Duration
    printed: list[Printed]
    timed: list[StepTiming]
    shapes: Shapes | None = None
    """The shapes of the outputs of the model that ends a segment, or that failed the run for having unplanned ones."""
    analyses: Annotated[tuple[Analysis, ...], Meta(max_length=1 << 16)] = ()


class HoldDevice(Message):
    """Sent during a run to request or release exclusive use of the card. The worker then waits for `Proceed`."""

    wanted: bool


class Proceed(Message):
    seconds: float = 0
    alone: bool = False


class Check(Message):
    """Check a job. The call's block is the request's body, and the reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    resolved: Resolved
    stored: dict[str, TensorType | None] | None
    """The types of the stored arrays. None asks the converter which arrays the job mentions, if it mentions any."""
    answers: list[Answer] = []
    """What was found out at each of the job's cuts so far."""
    attempt: str = ""
    """This is the same for the segments of one attempt at a job, so that a converter can go on where it stopped."""


class CheckedJob(Message):
    array_ids: list[str]
    options: JobOptions
    spec: JobSpec | None = None
    """The job's spec, or None if the types of those arrays are needed first."""
    plan: Plan | None = None


class CheckArray(Message):
    """Check an array. The call's block is the request's body, and the reply's data is the literals."""

    content_type: str
    query: str
    limits: dict[str, Any]
    extending: TensorType | None


class CheckedArray(Message):
    stored: TensorType
    sent: TensorType
    source: Input


class CheckProgram(Message):
    """Check a program. The call's block is the request's body."""

    content_type: str
    query: str
    limits: dict[str, Any]


class CheckedProgram(Message):
    posted: ProgramRequest


class CheckInference(Message):
    """Check a request to `/v2`. The call's block is the body, and the reply's data is the literals."""

    model: str
    json_bytes: int
    limits: dict[str, Any]


class CheckedInference(Message):
    asked: InferenceCall


class SplitLoad(Message):
    """Read a request to load a model under `/v2`. The call's block is the body, and the reply's data is its files."""

    limits: dict[str, Any]


class LoadSplit(Message):
    config: str | None
    sizes: dict[str, int]


class RenderInference(Message):
    """Write the JSON answer to a `/v2` request. The call's block is the job's outputs."""

    answer: InferenceResult


class RenderedInference(Message):
    sizes: list[int]
    """The reply's data is the JSON and then each binary output of text, and these are their sizes."""


class Render(Message):
    """Write an answer. The call's block is a job's outputs or an array, and the reply's data is the answer's body."""

    record: Any
    media: str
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
    """Whether the worker is unusable after this error."""
    ran: RunResult | None = None
    caption: tuple[str | None, str | None] | None = None

    @classmethod
    def from_error(cls, error: Error, *, fatal: bool = False, ran: RunResult | None = None) -> "Failed":
        return cls(error.code, error.reason, error.field, error.step, error.phase, error.log, fatal, ran, error.caption)

    def __post_init__(self) -> None:
        if self.code not in ERRORS:
            raise ValueError("unknown error code")

    def to_error(self) -> Error:
        error = ERRORS[self.code](self.reason, field=self.field, step=self.step, phase=self.phase, log=self.log)
        error.caption = self.caption
        return error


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
    | SplitLoad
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
    | LoadSplit
    | Rendered
    | RenderedInference
    | Failed
)
R = TypeVar("R", bound=Message)
"""The result that a call expects."""
