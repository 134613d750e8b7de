"""What a backend has to provide to run generated kernels. Users' kernels also need a `Launcher`."""

import abc
import contextlib
import mmap
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from cachetools import LRUCache

from gpujobs.core.dtypes import Array
from gpujobs_kernels import instructions as do
from gpujobs_kernels.schedule import Target
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import ArrayRef, RunResult
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.engine import Engine

_MOST_KERNELS = 1024

Memory = TypeVar("Memory")
Kernel = TypeVar("Kernel")


class Primitives(Engine, Generic[Memory, Kernel]):
    def __init__(self, device: DeviceSpec, target: Target, largest_buffer_bytes: int) -> None:
        super().__init__(device)
        self.target = target
        self._generated: LRUCache[str, Kernel] = LRUCache(_MOST_KERNELS)
        self.copies: dict[int, Memory] = {}
        """The device's copies of stored arrays, by handle. The front end decides which copies exist."""
        self.largest_buffer_bytes = largest_buffer_bytes

    @abc.abstractmethod
    def working(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for a job. It waits for the device on exit, and raises `MemoryError` if memory ran out."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Allocate device memory, which is freed once nothing refers to it."""

    @abc.abstractmethod
    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        """Return a sub-buffer that is valid while `memory` is held. OpenCL needs `start` at a `PART_ALIGNMENT`."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Give free memory back to the driver."""

    @abc.abstractmethod
    def idle_bytes(self) -> int:
        """Count the free memory that the pool holds."""

    @abc.abstractmethod
    def upload(self, memory: Memory, host: Array) -> None: ...

    @abc.abstractmethod
    def download(self, memory: Memory, host: Array) -> None: ...

    @abc.abstractmethod
    def zero(self, memory: Memory, nbytes: int) -> None: ...

    @abc.abstractmethod
    def compile(self, sources: Sequence[str]) -> list[Kernel]: ...

    @abc.abstractmethod
    def launch(self, kernel: Kernel, launch: do.Launch, buffers: Sequence[Memory]) -> None: ...

    @abc.abstractmethod
    def start_clock(self) -> None: ...

    @abc.abstractmethod
    def stop_clock(self) -> Callable[[], float]:
        """Return a function that reads the elapsed milliseconds, once the device has caught up."""

    def pinned(self, nbytes: int) -> Array:
        """Allocate pinned host memory, which the device copies asynchronously. It lasts as long as the worker."""
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        self.pin(memoryview(memory))
        return np.frombuffer(memory, np.uint8)

    def limit_idle(self) -> None:
        if self.idle_bytes() > self.most_idle_bytes:
            self.trim()

    def kernel(self, source: str, ran: RunResult) -> Kernel:
        if source not in self._generated:
            self.compile_missing([source], ran)
        return self._generated[source]

    def compile_missing(self, sources: Sequence[str], ran: RunResult) -> None:
        """Compile the kernels that this worker does not have yet, all together."""
        if missing := [source for source in sources if source not in self._generated][:_MOST_KERNELS]:
            since = time.perf_counter()
            self._generated.update(zip(missing, self.compile(missing), strict=True))
            ran.build_s += time.perf_counter() - since

    def attach(self, array: ArrayRef, host: memoryview) -> Memory:
        memory = self.allocate(array.nbytes)
        self.upload(memory, np.frombuffer(host, np.uint8, array.nbytes))
        return memory

    # The rest are only for devices whose spec or target says that they have them.

    def allocate_shared(self, nbytes: int) -> Memory:
        raise NotImplementedError

    def export(self, memory: Memory) -> int:
        raise NotImplementedError

    def gemm(self, gemm: do.Gemm, buffers: Sequence[Memory]) -> None:
        raise NotImplementedError

    def infer(self, infer: do.Infer, buffers: Sequence[Memory], job: RunContext) -> None:
        raise NotImplementedError

    def call_library(self, call: do.LibraryCall, buffers: Sequence[Memory]) -> None:
        raise NotImplementedError

    def forget(self, handles: Sequence[int]) -> None:
        super().forget(handles)
        for handle in handles:
            self.copies.pop(handle, None)
        self.limit_idle()  # A program drops arrays between all of its jobs, so emptying the pool would slow each.
