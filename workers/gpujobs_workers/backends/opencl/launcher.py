"""Launches users' kernels on an OpenCL device."""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyopencl as cl
from cachetools import FIFOCache

from gpujobs.core.dtypes import Shape
from gpujobs.core.errors import BuildFailed, InvalidLaunch, KernelFault
from gpujobs.core.graph import Geometry, KernelStep
from gpujobs.core.profiles import Profile
from gpujobs.core.programs import Program
from gpujobs_kernels.guard import start_in_region
from gpujobs_kernels.instructions import LoopLaunch
from gpujobs_workers.backends.opencl import compiler
from gpujobs_workers.backends.opencl.oclgrind import Oclgrind
from gpujobs_workers.backends.opencl.statics import with_safe_statics
from gpujobs_workers.backends.opencl.traps import trapping
from gpujobs_workers.ipc.messages import Built
from gpujobs_workers.runtime.guards import Guarded, Regions, suspects, trespass
from gpujobs_workers.runtime.launcher import Clock, Launcher, Relaunch, attributed, check_sizes, in_three
from gpujobs_workers.runtime.pages import VOID_BYTES, isolated_memory, set_writable
from gpujobs_workers.runtime.primitives import Primitives
from gpujobs_workers.runtime.sanitizer import HostArgument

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


class _Binary(msgspec.Struct, array_like=True):
    """What the front end keeps of a build. The source stays, for the sanitizer and for drivers that give no binary."""

    program: Program
    code: bytes | None


class _Module:
    def __init__(self, built: Any, program: Program) -> None:
        self.program = program
        self.groups: FIFOCache[tuple[str, Geometry, int], Shape | None] = FIFOCache(256)
        """The work-group size of each launch that has been found to fit the device."""
        self._built = built
        self._kernels: dict[str, Any] = {}

    def kernel(self, step: KernelStep) -> Any:
        if step.symbol not in self._kernels:
            kernel = self._kernels[step.symbol] = cl.Kernel(self._built, step.symbol)
            # Without types, PyOpenCL finds out what a value is by catching C++ exceptions, which is slow.
            kernel.set_scalar_arg_dtypes([np.void if each.by_value else None for each in step.arguments])
        return self._kernels[step.symbol]


class OpenclLauncher(Launcher[Any, _Module]):
    def __init__(self, engine: Primitives[Any, Any], context: Any, enqueue: Enqueue) -> None:
        super().__init__(engine, _OpenclRegions(context, is_cpu=engine.target.is_cpu))
        self._context = context
        self._enqueue = enqueue
        self._device = context.devices[0]
        # PoCL compiles a kernel for its launch's sizes, whatever it is given. Asking it for a binary only adds a
        # slower compilation for any size, which can crash version 5. So there, the program stands in for one.
        self._is_pocl = "Portable Computing Language" in self._device.platform.name
        self._latest: tuple[bytes, Any] = b"", None

    def compile(self, program: Program, names: Sequence[str]) -> Built:
        built, contents = compiler.build_and_read(self._context, program)
        if self._is_pocl and (safe := with_safe_statics(self._context, program, contents)) is not program:
            program = safe
            built, contents = compiler.build_and_read(self._context, program)
        code = built.get_info(cl.program_info.BINARIES)[0] if contents.kernels and not self._is_pocl else None
        self._latest = msgspec.msgpack.encode(_Binary(program, code)), _Module(built, program)
        return Built(contents, self._latest[0])

    def load(self, binary: memoryview) -> _Module:
        if binary == self._latest[0]:
            module: _Module = self._latest[1]
            self._latest = b"", None  # A later load has to start its variables afresh.
            return module
        program, code = msgspec.structs.astuple(msgspec.msgpack.decode(binary, type=_Binary))
        if code is None:
            return _Module(compiler.build_program(self._context, program)[0], program)
        options = [option for option in program.options if option.startswith("-cl-")]  # Some apply at load time.
        try:
            return _Module(cl.Program(self._context, [self._device], [code]).build(options), program)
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
            except cl.MemoryError:  # An op in the same loop has run out.
                raise
            except cl.Error as error:
                reason = f"the kernel crashed ({compiler.status_name(error)}); {suspects(step, buffers)}"
                raise KernelFault(reason) from None

    def launch(
        self, module: _Module, step: KernelStep, arguments: Sequence[Any], constants: Sequence[Any], clock: Clock
    ) -> None:
        kernel, group = self._prepared(module, step, _with_local_memory(step, arguments))
        sizes = step.geometry
        with clock():
            try:
                self._enqueue(kernel, sizes.outer, group, sizes.offset)
            except cl.Error as error:
                raise InvalidLaunch(f"the driver refused the launch: {compiler.status_name(error)}") from None
        if self._engine.target.is_cpu:
            self._engine.wait()  # This wait releases the GIL, so that `_report` can run if the kernel faults.

    def bind(self, module: _Module, launch: LoopLaunch, arguments: list[Any], slots: Mapping[int, Any]) -> Relaunch:
        step, values = launch.step, _with_local_memory(launch.step, arguments)
        kernel, group = self._prepared(module, step, values)
        places = [(buffer.position, slot) for buffer, slot in zip(launch.buffers, launch.slots, strict=True)]
        set_arguments, enqueue, size, offset = kernel.set_args, self._enqueue, step.geometry.outer, step.geometry.offset

        def relaunch() -> None:
            for position, slot in places:
                values[position] = slots[slot]
            set_arguments(*values)
            enqueue(kernel, size, group, offset)

        return relaunch

    def sanitize(
        self, module: _Module, step: KernelStep, arguments: Sequence[HostArgument], constants: Sequence[Any]
    ) -> str:
        values = [argument if isinstance(argument, bytes) else None for argument in arguments]
        _, group = self._prepared(module, step, _with_local_memory(step, values))
        Oclgrind(self._device, step, arguments).check(module.program, group)
        return Oclgrind.name

    def profile(self, module: _Module, step: KernelStep) -> Profile:
        kernel, device, asked = module.kernel(step), self._device, cl.kernel_work_group_info
        group = self._checked_group(kernel, step)
        notes = ["OpenCL does not tell a kernel's registers or its occupancy."]
        if not group:
            notes.append("The driver chose the work-group size, and does not tell which.")
        return Profile(
            block_size=math.prod(group) if group else None,
            max_block=compiler.largest_group(kernel, device),
            warp_size=max(kernel.get_work_group_info(asked.PREFERRED_WORK_GROUP_SIZE_MULTIPLE, device), 1),
            blocks=math.prod(step.geometry.outer) // math.prod(group) if group else None,
            multiprocessors=device.max_compute_units,
            registers=None,
            shared_bytes=_local_bytes(kernel, step, device),
            # PoCL gives the same figure for every kernel.
            private_bytes=None if self._is_pocl else kernel.get_work_group_info(asked.PRIVATE_MEM_SIZE, device),
            occupancy=None,
            notes=notes,
        )

    def _prepared(self, module: _Module, step: KernelStep, values: Sequence[Any]) -> tuple[Any, Shape | None]:
        """Return the kernel with its arguments set, and the work-group size."""
        kernel = module.kernel(step)
        try:
            kernel.set_args(*values)
        except cl.Error:
            _name_refused_argument(kernel, step, values)
            raise
        key = step.symbol, step.geometry, sum([each.local_bytes or 0 for each in step.arguments])
        if key not in module.groups:
            module.groups[key] = self._checked_group(kernel, step)
        return kernel, module.groups[key]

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
        if (local_bytes := _local_bytes(kernel, step, device)) > device.local_mem_size:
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
                return trespass(each.passed, into - start, "wrote" if 0 <= into < mapped.size else "reached")
        where = "a null pointer" if address < mmap.PAGESIZE else "an address that is in none of its buffers"
        return KernelFault(f"the kernel crashed on {where}; {suspects(step, buffers)}")


def _with_local_memory(step: KernelStep, arguments: Sequence[Any]) -> list[Any]:
    pairs = zip(step.arguments, arguments, strict=True)
    return [cl.LocalMemory(argument.local_bytes) if argument.local_bytes else value for argument, value in pairs]


def _name_refused_argument(kernel: Any, step: KernelStep, values: Sequence[Any]) -> None:
    for position, (argument, value) in enumerate(zip(step.arguments, values, strict=True)):
        try:
            kernel.set_arg(position, value)
        except cl.Error as error:
            reason = f"the driver refused it for the parameter {argument.declaration}: {compiler.status_name(error)}"
            raise InvalidLaunch(reason, field=f"args[{position}]") from None


def _local_bytes(kernel: Any, step: KernelStep, device: Any) -> int:
    given = sum(argument.local_bytes or 0 for argument in step.arguments)
    return max(given, int(kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)))


def _address(buffer: Any) -> int:
    return int(buffer.hostbuf.ctypes.data)
