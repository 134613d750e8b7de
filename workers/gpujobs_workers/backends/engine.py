"""What every backend is to its worker."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from cachetools import LRUCache

from gpujobs._dtypes import NUMPY, Array
from gpujobs._errors import DeviceBusy, Error, OutOfMemory, Unsupported
from gpujobs._graph import Graph, Input, Program, Signature, pack
from gpujobs_workers.messages import DeviceSpec, Printed, Ran

_CACHED_GRAPH_BYTES = 4 << 20

_decoder = msgspec.msgpack.Decoder(Graph)


@dataclass(slots=True)
class Job:
    """One run of a graph."""

    blocks: Sequence[memoryview]
    outputs: list[Array]
    """To be filled."""
    build_s: float = 0
    printed: list[Printed] = field(default_factory=list)

    def read(self, source: Input, dtype: str) -> Array:
        """The elements that an input's strides reach, flat and in this machine's byte order."""
        flat = np.frombuffer(self.blocks[source.block], NUMPY[dtype], source.count, source.start)
        return flat.byteswap() if source.big_endian else flat


Routine = Callable[[Job], None]


class Engine(abc.ABC):
    def __init__(self, device: DeviceSpec) -> None:
        self.device = device
        self._prepared: LRUCache[bytes, tuple[int, Graph, list[int], int, Routine]] = LRUCache(
            _CACHED_GRAPH_BYTES, getsizeof=lambda entry: entry[0]
        )

    def run(self, encoded: bytes, blocks: Sequence[memoryview], outputs: memoryview | None) -> tuple[Ran, bytearray]:
        """Without a block for the outputs, they are returned."""
        if (prepared := self._prepared.get(encoded)) is None:
            graph = _decoder.decode(encoded)
            weight = min(len(encoded) + 4096, _CACHED_GRAPH_BYTES)
            prepared = self._prepared[encoded] = weight, graph, *pack(graph.output_types), self.prepare(graph)
        _, graph, starts, nbytes, routine = prepared
        inline = bytearray(nbytes if outputs is None else 0)
        block = memoryview(inline) if outputs is None else outputs
        job = Job(blocks, [graph.types[v].array_at(block, at) for v, at in zip(graph.outputs, starts, strict=True)])
        try:
            routine(job)
        except Error as error:
            error.phase = error.phase or "run"
            raise
        return Ran(job.build_s, job.printed), inline

    @abc.abstractmethod
    def prepare(self, graph: Graph) -> Routine:
        """Do once whatever does not depend on the data."""

    @abc.abstractmethod
    def free_bytes(self) -> int | None: ...

    def build(self, program: Program) -> Signature:
        raise Unsupported(f"the {self.device.backend} backend runs no kernels")

    def pin(self, memory: memoryview) -> Callable[[], None] | None:
        """Prepare host memory for many transfers, and return what undoes that."""
        return None

    def require(self, nbytes: int) -> None:
        if nbytes > self.device.total_bytes:
            raise OutOfMemory(f"the job needs {nbytes:,} bytes at once, but the device has {self.device.total_bytes:,}")

    def busy(self, nbytes: int) -> DeviceBusy:
        free = self.free_bytes()
        left = "too few are" if free is None else f"only {free:,} are"
        return DeviceBusy(f"the job needs {nbytes:,} bytes at once, and {left} free just now")
