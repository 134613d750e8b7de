"""Launches users' kernels on an OpenCL device."""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyopencl as cl

from gpujobs.core.dtypes import Shape
from gpujobs.core.errors import BuildFailed, InvalidLaunch, KernelFault
from gpujobs.core.graph import KernelStep
from gpujobs.core.programs import Program
from gpujobs_kernels.guard import start_in_region
from gpujobs_workers.backends.opencl import compiler
from gpujobs_workers.backends.opencl.traps import trapping
from gpujobs_workers.ipc.messages import Built
from gpujobs_workers.runtime.guards import Guarded, Regions, suspects, trespass
from gpujobs_workers.runtime.launcher import Clock, Launcher, attributed, check_sizes, in_three
from gpujobs_workers.runtime.pages import VOID_BYTES, isolated_memory, set_writable
from gpujobs_workers.runtime.primitives import Primitives

Enqueue = Callable[[Any, Shape, Shape | None, Shape | None], None]

_MOST_WORK_ITEMS = 2**40
_MOST_GROUPS = 2**32 - 1


class _OpenclRegions(Regions[Any]):
    def __init__(self, context: Any, *, is_cpu: bool) -> None:
        self._context = context
        self._is_cpu = is_cpu

    def allocate(self, nbytes: int) -> Any:
        context, flags = self._context, cl.mem_flags.READ_WRITE
        if self._is_cpu:
            pages = np.frombuffer(isolated_memory(nbytes), np.uint8)
            return cl.Buffer(context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=pages)
        return cl.Buffer(context, flags, nbytes)

    def is_read_only(self, memory: Any) -> bool:
        return bool(memory.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY)


class _Module(dict[str, Any]):
    """A program's kernels, by name."""

    def __init__(self, program: Any) -> None:
        self._program = program

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, cl.Kernel(self._program, name))


class OpenclLauncher(Launcher[Any, _Module]):
    def __init__(self, engine: Primitives[Any, Any], context: Any, enqueue: Enqueue) -> None:
        super().__init__(engine, _OpenclRegions(context, is_cpu=engine.target.is_cpu))
        self._context = context
        self._enqueue = enqueue
        self._engine = engine
        self._device = context.devices[0]
        # PoCL compiles a kernel for its launch's sizes, whatever it is given. Asking it for a binary only adds a
        # slower compilation for any size, which can crash version 5. So there, the program stands in for one.
        self._has_binaries = "Portable Computing Language" not in self._device.platform.name
        self._latest: tuple[bytes, Any] = b"", None

    def compile(self, program: Program, names: Sequence[str]) -> Built:
        built, contents = compiler.build_and_read(self._context, program)
        if self._has_binaries and contents.kernels:
            options = tuple(each for each in program.options if each.startswith("-cl-"))  # Some apply at load time.
            program = Program(program.language, built.get_info(cl.program_info.BINARIES)[0], options)
        self._latest = msgspec.msgpack.encode(program), built
        return Built(contents, self._latest[0])

    def load(self, binary: memoryview) -> _Module:
        if binary == self._latest[0]:
            built, self._latest = self._latest[1], (b"", None)  # A later load has to start its variables afresh.
            return _Module(built)
        context, program = self._context, msgspec.msgpack.decode(binary, type=Program)
        if not self._has_binaries:
            return _Module(compiler.build_program(context, program)[0])
        try:
            return _Module(cl.Program(context, [self._device], [program.code]).build(list(program.options)))
        except cl.Error as error:
            raise BuildFailed(f"the program compiled, but does not load: {error.what}", phase="build") from None

    @contextlib.contextmanager
    def watching(self, step: KernelStep, buffers: Sequence[Guarded[Any]]) -> Iterator[None]:
        self._engine.wait()  # Whatever goes wrong before the launch, such as memory running out, is not the kernel's.
        with contextlib.ExitStack() as undo:
            if self._engine.target.is_cpu:
                undo.enter_context(trapping(functools.partial(self._report, step, buffers)))
                for region in (each.operands[0] for each in buffers if each.operands and not each.passed.is_result):
                    set_writable(_address(region), region.size, False)
                    undo.callback(set_writable, _address(region), region.size, True)
            try:
                yield
            except cl.Error as error:
                reason = f"the kernel crashed ({compiler.status_name(error)}); {suspects(step, buffers)}"
                raise KernelFault(reason) from None

    def launch(
        self, module: _Module, step: KernelStep, arguments: Sequence[Any], constants: Sequence[Any], clock: Clock
    ) -> None:
        kernel, sizes = module[step.symbol], step.geometry
        for position, each in enumerate(step.arguments):
            value = cl.LocalMemory(each.local_bytes) if each.local_bytes else arguments[position]
            try:
                kernel.set_arg(position, value)
            except cl.Error as error:
                reason = f"the driver refused it for the parameter {each.declaration}: {compiler.status_name(error)}"
                raise InvalidLaunch(reason, field=f"args[{position}]") from None
        group = self._checked_group(kernel, step)
        with clock():
            try:
                self._enqueue(kernel, sizes.outer, group, sizes.offset)
            except cl.Error as error:
                raise InvalidLaunch(f"the driver refused the launch: {compiler.status_name(error)}") from None
        if self._engine.target.is_cpu:
            self._engine.wait()  # This wait releases the GIL, so that `_report` can run if the kernel faults.

    def _checked_group(self, kernel: Any, step: KernelStep) -> Shape | None:
        """Check the launch's sizes, and return the work-group size. Drivers report bad sizes vaguely, or just abort."""
        device, sizes, group = self._device, step.geometry, step.geometry.inner
        required = tuple(kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device))
        if any(required) and in_three(group := group or required[: len(sizes.outer)]) != required:
            raise InvalidLaunch(f"got {group}, but the kernel's reqd_work_group_size is {required}", field="local_size")
        items = math.prod(sizes.outer)
        if items > _MOST_WORK_ITEMS or items // math.prod(group or (items,)) > _MOST_GROUPS:
            reason = f"a launch can have {_MOST_WORK_ITEMS:,} work-items in {_MOST_GROUPS:,} groups at most"
            raise InvalidLaunch(reason, field="global_size")
        if group:
            check_sizes("local_size", group, device.max_work_item_sizes, compiler.largest_group(kernel, device))
            if any(whole % part for whole, part in zip(sizes.outer, group, strict=True)):
                raise InvalidLaunch(f"{group} does not divide the global_size {sizes.outer}", field="local_size")
        given = sum(argument.local_bytes or 0 for argument in step.arguments)
        local_bytes = max(given, kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device))
        if local_bytes > device.local_mem_size:
            reason = f"the kernel needs {local_bytes:,} bytes of local memory, but this device has"
            raise InvalidLaunch(f"{reason} {device.local_mem_size:,}", field="args")
        return group

    def _report(self, step: KernelStep, buffers: Sequence[Guarded[Any]], address: int | None) -> None:
        self._engine.give_up(attributed(self._fault(step, buffers, address), step))

    def _fault(self, step: KernelStep, buffers: Sequence[Guarded[Any]], address: int | None) -> KernelFault:
        if address is None:
            return KernelFault("the kernel crashed on a misaligned or impossible address")
        for each in buffers:
            nbytes = each.passed.type.nbytes
            mapped = each.operands[0] if each.operands else each.memory
            into = address - _address(mapped)
            if -VOID_BYTES <= into < mapped.size + VOID_BYTES:
                start = start_in_region(self._engine.target, nbytes) if each.operands else 0
                return trespass(step, each.passed, into - start, "wrote" if 0 <= into < mapped.size else "reached")
        where = "a null pointer" if address < mmap.PAGESIZE else "an address that is in none of its buffers"
        return KernelFault(f"the kernel crashed on {where}; {suspects(step, buffers)}")


def _address(buffer: Any) -> int:
    return int(buffer.hostbuf.ctypes.data)
