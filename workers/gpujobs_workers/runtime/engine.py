"""What every backend is to its worker."""

import abc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from gpujobs.core.errors import DeviceBusy, Error, OutOfMemory, Unsupported
from gpujobs.core.graph import Graph, TensorType, aligned, pack
from gpujobs.core.programs import Program
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Built, Proceed, Run, RunResult, StepTiming
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.models import LoadedModels

_CACHED_GRAPH_BYTES = 4 << 20

_decoder = msgspec.msgpack.Decoder(Graph)

Routine = Callable[[RunContext], None]


class Layout(NamedTuple):
    """Where a graph's outputs go in their block."""

    types: list[TensorType]
    starts: list[int]
    nbytes: int
    step: int
    """From one job's to the next's."""


class Joint(abc.ABC):
    """In place of a routine that is called for each body, this does them all."""

    @abc.abstractmethod
    def run(
        self, count: int, blocks: Sequence[memoryview], outputs: memoryview, layout: Layout, ran: RunResult
    ) -> None: ...


class _Prepared(NamedTuple):
    weight: int
    layout: Layout
    routine: Routine | Joint


class Engine(abc.ABC):
    gpu: int | None = None
    """Its CUDA ordinal, if it has one."""

    def __init__(self, device: DeviceSpec) -> None:
        self.device = device
        self.descriptor: Callable[[int], int]
        """The one that the front end sent for a handle."""
        self.hold_device: Callable[[bool], Proceed]
        """Ask the front end to keep all other work off the card, or tell it that there is no more need."""
        self.give_up: Callable[[Error], None]
        """Fail the call from a thread that cannot return."""
        self.models: LoadedModels
        self.ran: RunResult | None = None
        """The reports so far of the job that is under way."""
        self._prepared: LRUCache[object, _Prepared] = LRUCache(_CACHED_GRAPH_BYTES, lambda entry: entry.weight)

    def run(
        self, run: Run, blocks: Sequence[memoryview], outputs: memoryview | None
    ) -> tuple[RunResult, bytearray, list[int]]:
        """Without a block for the outputs, they are returned. The last are the descriptors of what stays shared."""
        key = run.graph, *[(each.to_host, each.copy is None) for each in run.keeping]
        if (prepared := self._prepared.get(key)) is None:
            prepared = self._prepared[key] = self._prepare(run)
        _, layout, routine = prepared
        inline = bytearray((run.count - 1) * layout.step + layout.nbytes if outputs is None else 0)
        outputs = memoryview(inline) if outputs is None else outputs
        ran = self.ran = RunResult(0, [], [])
        exported: list[int] = []
        try:
            if isinstance(routine, Joint):
                routine.run(run.count, blocks, outputs, layout, ran)
            else:
                bodies, *others = blocks
                size = len(bodies) // run.count
                for number in range(run.count):
                    body, own = bodies[number * size : (number + 1) * size], outputs[number * layout.step :]
                    arrays = list(map(TensorType.array_at, layout.types, itertools.repeat(own), layout.starts))
                    routine(RunContext(run, [body, *others], arrays, ran, exported))
        except Error as error:
            error.phase = error.phase or "run"
            raise
        return ran, inline, exported

    def _prepare(self, run: Run) -> _Prepared:
        graph = _decoder.decode(run.graph)
        kept = list(zip(graph.kept, run.keeping, strict=True))
        outputs = graph.outputs + [value for value, keeping in kept if keeping.to_host]
        staying = [value for value, keeping in kept if keeping.copy is not None]
        routine = self.prepare(msgspec.structs.replace(graph, outputs=outputs, kept=staying))
        types = [graph.types[value] for value in outputs]
        starts, nbytes = pack(types)
        weight = min(len(run.graph) + 4096, _CACHED_GRAPH_BYTES)
        return _Prepared(weight, Layout(types, starts, nbytes, aligned(nbytes)), routine)

    @abc.abstractmethod
    def prepare(self, graph: Graph) -> Routine | Joint:
        """Do once whatever does not depend on the data."""

    @abc.abstractmethod
    def free_bytes(self) -> int | None: ...

    @abc.abstractmethod
    def admit_users_code(self) -> None:
        """The worker is confined now: get ready for users' code."""

    def build(self, program: Program, names: Sequence[str]) -> Built:
        raise Unsupported(f"the {self.device.backend} backend runs no kernels")

    def pin(self, memory: memoryview) -> Callable[[], None] | None:
        """Prepare host memory for many transfers, and return what undoes that."""
        return None

    def forget(self, handles: Sequence[int]) -> None:
        """Let go of any of these that are models, or copies of arrays."""
        self.models.forget(handles)

    def benchmark(self, job: RunContext, step: int, count: int, once_ms: Callable[[], float]) -> None:
        once_ms()  # The warm-up, which also compiles.
        granted = self.hold_device(True)
        times: list[float] = []
        deadline, longest_s = time.monotonic() + granted.seconds, 0.0
        while not times or (len(times) < count and time.monotonic() + longest_s < deadline):
            since = time.monotonic()
            times.append(once_ms())
            longest_s = max(longest_s, time.monotonic() - since)
        alone = granted.alone and time.monotonic() < deadline
        self.hold_device(False)
        job.ran.timed.append(StepTiming(step, statistics.median(times), min(times), max(times), len(times), alone))

    def require(self, nbytes: int) -> None:
        if nbytes > self.device.total_bytes:
            raise OutOfMemory(f"the job needs {nbytes:,} bytes at once, but the device has {self.device.total_bytes:,}")

    def busy(self, nbytes: int) -> DeviceBusy:
        free = self.free_bytes()
        left = "too few are" if free is None else f"only {free:,} are"
        return DeviceBusy(f"the job needs {nbytes:,} bytes at once, and {left} free just now")
