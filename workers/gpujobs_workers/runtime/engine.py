"""The interface that every backend implements for its worker."""

import abc
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from gpujobs.core.dtypes import Array
from gpujobs.core.errors import DeviceBusy, Error, OutOfMemory, Unsupported
from gpujobs.core.graph import Graph, TensorType, pack
from gpujobs.core.programs import Program
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Built, Proceed, Request, Run, RunResult, StepTiming
from gpujobs_workers.runtime.context import Layout, RunContext
from gpujobs_workers.runtime.models import LoadedModels

_CACHED_GRAPH_BYTES = 4 << 20

_decoder = msgspec.msgpack.Decoder(Graph)

Routine = Callable[[RunContext], None]


class LoadedGraph(NamedTuple):
    weight: int
    layout: Layout
    routine: Routine


class Engine(abc.ABC):
    gpu: int | None = None
    """The device's CUDA ordinal, if it has one."""

    def __init__(self, device: DeviceSpec) -> None:
        self.device = device
        self.most_idle_bytes = device.total_bytes // 32
        """The most idle memory that a pool keeps between jobs. Other workers on the card may need the rest."""
        self.descriptor: Callable[[int], int]
        """This returns the descriptor that the front end sent for a handle."""
        self.hold_device: Callable[[bool], Proceed]
        """Ask the front end to keep all other work off the card, or tell it that there is no more need."""
        self.give_up: Callable[[Error], None]
        """Fail the call from a thread that cannot return."""
        self.models: LoadedModels
        self.ran: RunResult | None = None
        """The reports that the running job has made so far."""
        self._prepared: LRUCache[object, LoadedGraph] = LRUCache(_CACHED_GRAPH_BYTES, lambda entry: entry.weight)

    def run(
        self, run: Run, blocks: Sequence[memoryview], outputs: memoryview | None
    ) -> tuple[RunResult, bytearray, list[int]]:
        """Run a job.

        Return its reports, its outputs if `outputs` is None, and the descriptors of shared kept values.
        """
        prepared = self.prepared(run)
        job = RunContext(run, blocks, prepared.layout, outputs)
        self.ran = job.ran
        try:
            prepared.routine(job)
        except Error as error:
            error.phase = error.phase or "run"
            raise
        return job.ran, job.inline, job.exported

    def run_together(self, calls: Sequence[tuple[Request, list[memoryview]]]) -> list[tuple[RunResult, bytearray]]:
        """Run as many of the first calls as can share their transfers, and return their results.

        If there are none, or one is refused, the list is empty, and the first call is then run by itself.
        An exception means that the worker cannot go on.
        """
        return []

    def prepared(self, run: Run) -> LoadedGraph:
        key = (run.graph, *[(kept.to_host, kept.copy is None) for kept in run.keeping]) if run.keeping else run.graph
        try:
            return self._prepared[key]
        except KeyError:
            pass
        prepared = self._prepared[key] = self._prepare(run)
        return prepared

    def _prepare(self, run: Run) -> LoadedGraph:
        graph = _decoder.decode(run.graph)
        kept = list(zip(graph.kept, run.keeping, strict=True))
        outputs = graph.outputs + [value for value, keeping in kept if keeping.to_host]
        staying = [value for value, keeping in kept if keeping.copy is not None]
        routine = self.prepare(msgspec.structs.replace(graph, outputs=outputs, kept=staying))
        types = [graph.types[value] for value in outputs]
        starts, nbytes = pack(types)
        weight = min(len(run.graph) + 4096, _CACHED_GRAPH_BYTES)
        return LoadedGraph(weight, Layout(types, starts, [tensor.nbytes for tensor in types], nbytes), routine)

    @abc.abstractmethod
    def prepare(self, graph: Graph) -> Routine:
        """Do once whatever does not depend on the data."""

    @abc.abstractmethod
    def free_bytes(self) -> int | None: ...

    def admit_users_code(self) -> None:  # noqa: B027
        """Prepare to run users' code. This is called once the worker is confined."""

    def build(self, program: Program, names: Sequence[str]) -> Built:
        raise Unsupported(f"the {self.device.backend} backend runs no kernels")

    def copy_to_host(self, tensor: TensorType, address: int) -> Array:
        """Copy the tensor at an address in the memory of `gpu`."""
        raise Unsupported(f"the {self.device.backend} backend has no addresses on a GPU")

    def cache_kernels(self, folder: Path, most_bytes: int) -> None:  # noqa: B027
        """Keep the kernels that the engine generates in this folder, if it can reuse their code."""

    def pin(self, memory: memoryview) -> Callable[[], None] | None:
        """Pin host memory for many transfers, and return a function that unpins it."""
        return None

    def forget(self, handles: Sequence[int]) -> None:
        """Release the models and the copies of arrays that have these handles."""
        self.models.forget(handles)

    def benchmark(self, job: RunContext, step: int, count: int, once_ms: Callable[[], float]) -> None:
        once_ms()  # This is the warm-up, which also compiles.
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
