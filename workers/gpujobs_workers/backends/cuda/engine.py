"""A CUDA device's context. All work goes to its default stream, in order."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from gpujobs.core.dtypes import NUMPY, Array
from gpujobs.core.errors import DeviceUnavailable, KernelFault, WorkerLost
from gpujobs.core.graph import TensorType
from gpujobs_kernels.instructions import Gemm, Infer, Launch, LibraryCall
from gpujobs_kernels.schedule import Target
from gpujobs_workers.backends.cuda import blas, library
from gpujobs_workers.backends.cuda.discovery import find_ordinals
from gpujobs_workers.backends.cuda.kernel_cache import KernelCache
from gpujobs_workers.backends.cuda.launcher import CUDA_ERRORS, STREAM, CudaLauncher, Pointer
from gpujobs_workers.backends.cuda.shared import SharedMemory
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import ArrayRef
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.scheduled import ScheduledEngine

driver, runtime = cupy.cuda.driver, cupy.cuda.runtime

_OUT_OF_MEMORY = 2  # The driver and the runtime use the same code.
_MOST_WORDS = 2048


class CudaEngine(ScheduledEngine[Any, Any]):
    def __init__(self, device: DeviceSpec) -> None:
        if (ordinal := find_ordinals().get(device.identity)) is None:
            raise DeviceUnavailable("the CUDA driver no longer lists it")
        super().__init__(device, Target("cuda", has_blas=True), device.total_bytes)
        runtime.setDevice(ordinal)
        self._ordinal = self.gpu = ordinal
        self._properties = runtime.getDeviceProperties(ordinal)
        self._architecture = f"sm_{self._properties['major']}{self._properties['minor']}"
        self._kernel_cache = KernelCache(self._architecture)
        self._pool = cupy.get_default_memory_pool()
        runtime.free(0)  # This creates the context.
        self._started, self._stopped = cupy.cuda.Event(), cupy.cuda.Event()
        # A launch takes an array of pointers to its arguments. For generated kernels, each is one word.
        self._words = np.zeros(_MOST_WORDS, np.int64)
        self._word_addresses = self._words.ctypes.data + 8 * np.arange(_MOST_WORDS)
        self._arguments = self._word_addresses.ctypes.data

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0])

    def pin(self, memory: memoryview) -> Callable[[], None] | None:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        try:
            runtime.hostRegister(address, len(memory), 0)
        except runtime.CUDARuntimeError:
            return None  # Transfers still work, at a ninth of the speed.
        return lambda: runtime.hostUnregister(address)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            try:
                yield
            except KernelFault:
                raise
            except BaseException:
                self.wait()  # The job's buffers are about to be reused.
                self.trim()
                raise
            self.wait()
        except CUDA_ERRORS as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError from None
            raise WorkerLost(f"the CUDA driver failed: {error}") from None
        self.limit_idle()

    def wait(self) -> None:
        runtime.streamSynchronize(STREAM)

    def allocate(self, nbytes: int) -> Any:
        return self._pool.malloc(nbytes)

    def part(self, memory: Any, start: int, nbytes: int) -> Pointer:
        return Pointer(memory.ptr + start)

    def allocate_shared(self, nbytes: int) -> SharedMemory:
        try:
            return SharedMemory(self._ordinal, nbytes)
        except MemoryError:
            self.trim()
            return SharedMemory(self._ordinal, nbytes)

    def export(self, memory: SharedMemory) -> int:
        return memory.export()

    def attach(self, array: ArrayRef, host: memoryview) -> Any:
        if array.shared and array.copy is not None:
            return SharedMemory(self._ordinal, array.nbytes, self.descriptor(array.copy))
        return super().attach(array, host)

    def idle_bytes(self) -> int:
        return int(self._pool.free_bytes())

    def trim(self) -> None:
        self._pool.free_all_blocks()

    def start_clock(self) -> None:
        self._started.record()

    def stop_clock(self) -> Callable[[], float]:
        self._stopped.record()
        return lambda: float(cupy.cuda.get_elapsed_time(self._started, self._stopped))

    def call_library(self, call: LibraryCall, buffers: Sequence[Any]) -> None:
        library.call(call, [buffer.ptr for buffer in buffers])

    def infer(self, infer: Infer, buffers: Sequence[Any], job: RunContext) -> None:
        addresses = [buffer.ptr for buffer in buffers]
        results = self.models.run(job, infer.step, list(zip(infer.inputs, addresses, strict=False)), infer.outputs)
        for target, result in zip(addresses[len(infer.inputs) :], results, strict=True):
            if result.type.size:  # It is on the host if the model had to run there.
                runtime.memcpyAsync(target, result.address, result.type.nbytes, runtime.memcpyDefault, STREAM)
        self.wait()  # The copies must finish before ONNX Runtime frees the results.

    def copy_to_host(self, tensor: TensorType, address: int) -> Array:
        host = np.empty(tensor.shape, NUMPY[tensor.dtype])
        if tensor.size:
            self.download(Pointer(address), host)
        self.wait()
        return host

    def upload(self, memory: Any, host: Array) -> None:
        runtime.memcpyAsync(memory.ptr, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice, STREAM)

    def download(self, memory: Any, host: Array) -> None:
        runtime.memcpyAsync(host.ctypes.data, memory.ptr, host.nbytes, runtime.memcpyDeviceToHost, STREAM)

    def zero(self, memory: Any, nbytes: int) -> None:
        runtime.memsetAsync(memory.ptr, 0, nbytes, STREAM)

    def cache_kernels(self, folder: Path, most_bytes: int) -> None:
        self._kernel_cache = KernelCache(self._architecture, folder, most_bytes)

    def compile(self, sources: Sequence[str]) -> list[Any]:
        functions = []
        for binary in self._kernel_cache.binaries(sources):
            module = cupy.cuda.function.Module()
            module.load(binary)
            functions.append(module.get_function("run"))  # The function keeps its module loaded.
        return functions

    def launch(self, kernel: Any, launch: Launch, buffers: Sequence[Any]) -> None:
        words = [buffer.ptr for buffer in buffers]
        words += launch.numbers
        struct.pack_into(f"{len(words)}q", self._words.data, 0, *words)
        driver.launchKernel(kernel.ptr, launch.groups, 1, 1, launch.threads, 1, 1, 0, STREAM, self._arguments, 0)

    def gemm(self, gemm: Gemm, buffers: Sequence[Any]) -> None:
        blas.gemm(gemm, *(buffer.ptr for buffer in buffers))

    def new_launcher(self) -> CudaLauncher:
        return CudaLauncher(self, self._properties, self._architecture)
