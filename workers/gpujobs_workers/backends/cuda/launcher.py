"""Launches users' kernels on a CUDA device."""

import contextlib
import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cachetools import FIFOCache
from cuda.bindings import driver as bindings
from msgspec import Struct
from msgspec.structs import replace

from gpujobs.core.errors import BuildFailed, InvalidLaunch, KernelFault, WorkerLost
from gpujobs.core.graph import Geometry, KernelStep
from gpujobs.core.profiles import Counters, Profile
from gpujobs.core.programs import KernelInfo, Program
from gpujobs.core.sanitizers import COMPUTE_SANITIZER
from gpujobs_workers.backends.cuda import hopper, sanitizer
from gpujobs_workers.backends.cuda.compiler import compile_program
from gpujobs_workers.backends.cuda.counters import read_counters
from gpujobs_workers.backends.cuda.cubin import read_cubin
from gpujobs_workers.backends.cuda.options import with_line_info
from gpujobs_workers.backends.cuda.ptx import read_ptx
from gpujobs_workers.backends.cuda.shared import SharedMemory
from gpujobs_workers.ipc.messages import Built
from gpujobs_workers.runtime import compute_sanitizer
from gpujobs_workers.runtime.guards import Guarded, Regions, suspects
from gpujobs_workers.runtime.launcher import Clock, Launcher, check_sizes, in_three
from gpujobs_workers.runtime.primitives import Primitives
from gpujobs_workers.runtime.profiles import NoCounters, cuda_occupancy
from gpujobs_workers.runtime.programs import build_failed, tidy
from gpujobs_workers.runtime.sanitizer import HostArgument

driver, runtime = cupy.cuda.driver, cupy.cuda.runtime

CUDA_ERRORS = (driver.CUDADriverError, runtime.CUDARuntimeError)
STREAM = 0

_ILLEGAL_ADDRESS = 700
_ADDRESS = struct.Struct("Q")
_LOG_BYTES = 16_384


class Pointer(Struct, gc=False):
    ptr: int


class _Module(NamedTuple):
    loaded: Any
    checked: FIFOCache[tuple[str, Geometry], tuple[int, ...]]
    """The leading arguments of each launch that has been found to fit the device."""
    cubin: bytes
    """The code, for the sanitizer. It is empty on a device that has none."""


class _CudaRegions(Regions[Any]):
    def __init__(self, engine: Primitives[Any, Any]) -> None:
        self._engine = engine

    def allocate(self, nbytes: int) -> Any:
        engine = self._engine
        return engine.allocate_shared(nbytes) if engine.device.shares_memory else engine.allocate(nbytes)

    def is_read_only(self, memory: Any) -> bool:
        return isinstance(memory, SharedMemory) and memory.is_read_only


class CudaLauncher(Launcher[Any, _Module]):
    def __init__(self, engine: Primitives[Any, Any], properties: dict[str, Any], architecture: str) -> None:
        super().__init__(engine, _CudaRegions(engine))
        self._engine = engine
        self._properties = properties
        self._architecture = architecture

    def compile(self, program: Program, names: Sequence[str]) -> Built:
        if program.language == "ptx":
            cubin, contents = _assemble(program.source), read_ptx(program.source)
        elif program.language == "cubin":
            cubin, contents = program.code, read_cubin(program.code, self._architecture)
        else:
            if compute_sanitizer.runner:
                program = replace(program, options=with_line_info(program.options))
            compiled, contents = compile_program(program, names, self._architecture)
            cubin = compiled.cubin or _assemble(compiled.ptx)
        module = self.load(memoryview(cubin)).loaded
        kernels = tuple(self._measured(module, each) for each in contents.kernels)
        found = [(each, *bindings.cuModuleGetGlobal(module.ptr, each.symbol.encode())) for each in contents.constants]
        constants = tuple(replace(each, nbytes=nbytes) for each, failure, _, nbytes in found if not failure)
        return Built(replace(contents, kernels=kernels, constants=constants), cubin)

    def load(self, binary: memoryview) -> _Module:
        module = cupy.cuda.function.Module()
        cubin = bytes(binary)
        with self._loading():
            module.load(cubin)
        return _Module(module, FIFOCache(256), cubin if compute_sanitizer.runner else b"")

    @contextlib.contextmanager
    def watching(self, step: KernelStep, buffers: Sequence[Guarded[Any]]) -> Iterator[None]:
        try:
            yield
        except CUDA_ERRORS as error:
            hint = f"; {suspects(step, buffers)}" if error.status == _ILLEGAL_ADDRESS else ""
            raise KernelFault(f"the kernel crashed: {error}{hint}") from None

    def launch(
        self, module: _Module, step: KernelStep, arguments: Sequence[Any], constants: Sequence[Any], clock: Clock
    ) -> None:
        sizes = step.geometry
        # Dynamic shared memory is a setting of the function, which another launch may have changed.
        if sizes.shared_bytes or (launch := module.checked.get((step.symbol, sizes))) is None:
            with self._loading():
                function = module.loaded.get_function(step.symbol).ptr
            self._check(function, sizes)
            launch = function, *in_three(sizes.outer), *in_three(sizes.inner or ()), sizes.shared_bytes, STREAM
            module.checked[step.symbol, sizes] = launch
        if any(argument.tensor_map for argument in step.arguments):
            hopper.check_card(step, self._properties["major"])
            arguments = [
                hopper.encode_tensor_map(argument.tensor_map, value.ptr) if argument.tensor_map else value
                for argument, value in zip(step.arguments, arguments, strict=True)
            ]
        if step.passing is not None:
            arguments = [arguments[each] if isinstance(each, int) else each for each in step.passing]
        values = [
            value if isinstance(value, bytes) else _ADDRESS.pack(0 if value is None else value.ptr)
            for value in arguments
        ]
        pointers = (ctypes.c_char_p * len(values))(*values)
        with self._filled(module.loaded, step, constants) if constants else contextlib.nullcontext(), clock():
            try:
                if sizes.cluster:
                    hopper.check_card(step, self._properties["major"])
                    hopper.launch_in_clusters(launch[0], sizes, ctypes.addressof(pointers))
                elif sizes.syncs_grid:
                    driver.launchCooperativeKernel(*launch, ctypes.addressof(pointers))
                else:
                    driver.launchKernel(*launch, ctypes.addressof(pointers), 0)
            except driver.CUDADriverError as error:
                raise InvalidLaunch(f"the driver refused the launch: {error}") from None

    def sanitize(
        self, module: _Module, step: KernelStep, arguments: Sequence[HostArgument], constants: Sequence[Any]
    ) -> str:
        with self._loading():
            function = module.loaded.get_function(step.symbol).ptr
        self._check(function, step.geometry)
        hopper.check_card(step, self._properties["major"])
        copies = [np.empty(filling.nbytes, np.uint8) for filling in step.constants]
        for memory, copy in zip(constants, copies, strict=True):
            self._engine.download(memory, copy)
        self._engine.wait()
        sanitizer.sanitize(module.cubin, step, arguments, [copy.tobytes() for copy in copies])
        return COMPUTE_SANITIZER

    def profile(self, module: _Module, step: KernelStep) -> Profile:
        function, card, sizes = module.loaded.get_function(step.symbol).ptr, self._properties, step.geometry
        block_size = math.prod(sizes.inner or ())
        registers = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
        shared = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function) + sizes.shared_bytes
        at_once = driver.occupancyMaxActiveBlocksPerMultiprocessor(function, block_size, sizes.shared_bytes)
        return Profile(
            block_size=block_size,
            max_block=driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function),
            warp_size=card["warpSize"],
            blocks=math.prod(sizes.outer),
            multiprocessors=card["multiProcessorCount"],
            registers=registers,
            shared_bytes=shared,
            private_bytes=driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function),
            occupancy=cuda_occupancy(card, at_once, block_size=block_size, registers=registers, shared_bytes=shared),
            notes=[],
        )

    def read_counters(self, replay: Callable[[Clock], None]) -> Counters:
        try:
            if not self._engine.hold_device(True).alone:
                raise NoCounters("other work was on the card; try again")
            try:
                return read_counters(runtime.getDevice(), replay)
            finally:
                self._engine.wait()
        except (KernelFault, *CUDA_ERRORS):  # The same launch has just succeeded without counters.
            reason = "the card failed while its counters were read, as it can beside another program; try again"
            raise WorkerLost(reason) from None
        finally:
            self._engine.hold_device(False)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except driver.CUDADriverError as error:
            reason = f"the program compiled, but does not load on this {self._architecture} device: {error}"
            raise BuildFailed(reason, phase="build") from None

    def _measured(self, module: Any, kernel: KernelInfo) -> KernelInfo:
        with self._loading():
            function = module.get_function(kernel.symbol).ptr
        return replace(
            kernel,
            registers=driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_NUM_REGS, function),
            shared_bytes=driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
            max_block=driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function),
        )

    def _check(self, function: int, sizes: Geometry) -> None:
        properties, block = self._properties, sizes.inner or ()
        most_threads = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        check_sizes("grid", sizes.outer, properties["maxGridSize"])
        check_sizes("block", block, properties["maxThreadsDim"], most_threads)
        if sizes.shared_bytes:
            static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            if sizes.shared_bytes > (room := properties["sharedMemPerBlockOptin"] - static):
                reason = f"got {sizes.shared_bytes:,}, but this kernel on this device allows {room:,}"
                raise InvalidLaunch(reason, field="shared_bytes")
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, attribute, sizes.shared_bytes)
        if sizes.syncs_grid:
            each = driver.occupancyMaxActiveBlocksPerMultiprocessor(function, math.prod(block), sizes.shared_bytes)
            if (blocks := math.prod(sizes.outer)) > (most := each * properties["multiProcessorCount"]):
                reason = f"got {blocks:,} blocks, but the kernel syncs its grid, and only {most:,} can run at once"
                raise InvalidLaunch(reason, field="grid")

    @contextlib.contextmanager
    def _filled(self, module: Any, step: KernelStep, constants: Sequence[Any]) -> Iterator[None]:
        """Fill the step's `__constant__` variables, and restore their previous values on exit."""
        with contextlib.ExitStack() as undo:
            for filling, memory in zip(step.constants, constants, strict=True):
                _, address, nbytes = bindings.cuModuleGetGlobal(module.ptr, filling.symbol.encode())
                variable, saved = Pointer(int(address)), self._engine.allocate(nbytes)
                _copy(saved, variable, nbytes)
                undo.callback(_copy, variable, saved, nbytes)
                runtime.memsetAsync(variable.ptr, 0, nbytes, STREAM)
                _copy(variable, memory, filling.nbytes)
            yield


def _copy(to: Any, source: Any, nbytes: int) -> None:
    runtime.memcpyAsync(to.ptr, source.ptr, nbytes, runtime.memcpyDeviceToDevice, STREAM)


def _assemble(ptx: str) -> bytes:
    """Assemble PTX with the driver's own assembler."""
    log, option, text = bytearray(_LOG_BYTES), bindings.CUjit_option, ptx.encode() + b"\0"
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, state = bindings.cuLinkCreate(len(options), options, [log, len(log)])
    if status:
        raise build_failed(f"error: {status.name}")
    try:
        kind = bindings.CUjitInputType.CU_JIT_INPUT_PTX
        [status] = bindings.cuLinkAddData(state, kind, text, len(text), b"kernel.ptx", 0, None, None)
        if not status:
            status, address, nbytes = bindings.cuLinkComplete(state)
        if status:
            said = str(log.partition(b"\0")[0], "utf-8", "replace").replace("application ptx input", "kernel.ptx")
            raise build_failed(tidy(said) or f"error: {status.name}")
        return ctypes.string_at(int(address), nbytes)
    finally:
        bindings.cuLinkDestroy(state)
