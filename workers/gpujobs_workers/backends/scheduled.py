"""Engines that carry out a schedule of kernel launches. CUDA and OpenCL differ only in the primitives."""

import abc
import contextlib
import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from gpujobs._dtypes import Array
from gpujobs._errors import Error, KernelFault, OutOfMemory
from gpujobs._graph import Graph, KernelStep, Program, Signature
from gpujobs_kernels.lower import lower
from gpujobs_kernels.schedule import Download, Gemm, Instruction, Launch, Schedule, Target, Upload, UserLaunch
from gpujobs_workers.backends.engine import Engine, Job, Routine
from gpujobs_workers.messages import DeviceSpec, Printed
from gpujobs_workers.transcript import CAPACITY, take_transcript

Memory = TypeVar("Memory")
Kernel = TypeVar("Kernel")

_libc = ctypes.CDLL(None)


class ScheduledEngine(Engine, Generic[Memory, Kernel]):
    def __init__(self, device: DeviceSpec, target: Target, largest_buffer_bytes: int) -> None:
        super().__init__(device)
        self.target = target
        self._largest_buffer_bytes = largest_buffer_bytes
        self._generated: LRUCache[str, Kernel] = LRUCache(1024)
        self._programs: LRUCache[Program, tuple[Kernel, Signature]] = LRUCache(64)

    @abc.abstractmethod
    def working(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a job. It waits for the device at the end, and raises `MemoryError` if that ran out."""

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """The memory is free again once nothing refers to it."""

    @abc.abstractmethod
    def upload(self, memory: Memory, host: Array) -> None: ...

    @abc.abstractmethod
    def download(self, memory: Memory, host: Array) -> None: ...

    @abc.abstractmethod
    def compile(self, source: str) -> Kernel: ...

    @abc.abstractmethod
    def launch(self, kernel: Kernel, launch: Launch, buffers: Sequence[Memory]) -> None: ...

    def gemm(self, gemm: Gemm, buffers: Sequence[Memory]) -> None:
        """Only for a target that has BLAS."""
        raise NotImplementedError

    @abc.abstractmethod
    def compile_program(self, program: Program) -> tuple[Kernel, Signature]: ...

    @abc.abstractmethod
    def launch_program(self, kernel: Kernel, step: KernelStep, buffers: Sequence[Memory]) -> None:
        """Run a user's kernel to its end, so that a fault is its own."""

    def build(self, program: Program) -> Signature:
        if program not in self._programs:
            self._programs[program] = self.compile_program(program)
        return self._programs[program][1]

    def prepare(self, graph: Graph) -> Routine:
        schedule = lower(graph, self.target)
        self.require(schedule.peak_bytes)
        if schedule.largest_bytes > self._largest_buffer_bytes:
            raise OutOfMemory(
                f"the job needs a buffer of {schedule.largest_bytes:,} bytes, "
                f"but the device's largest is {self._largest_buffer_bytes:,}"
            )
        return lambda job: self._execute(schedule, job)

    def _execute(self, schedule: Schedule, job: Job) -> None:
        slots: dict[int, Memory] = {}
        try:
            with self.working():
                try:
                    for allocate, instruction, free in schedule.stages:
                        for slot, nbytes in allocate:
                            slots[slot] = self.allocate(nbytes)
                        self._perform(instruction, [slots[slot] for slot in instruction.slots], job)
                        for slot in free:
                            del slots[slot]
                finally:
                    slots.clear()
        except MemoryError:
            raise self.busy(schedule.peak_bytes) from None

    def _perform(self, instruction: Instruction, buffers: list[Memory], job: Job) -> None:
        match instruction:
            case Launch():
                kernel = _cached(self._generated, instruction.source, self.compile, job)
                self.launch(kernel, instruction, buffers)
            case Upload():
                self.upload(buffers[0], job.read(instruction.input, instruction.dtype))
            case Download():
                self.download(buffers[0], job.outputs[instruction.position])
            case Gemm():
                self.gemm(instruction, buffers)
            case UserLaunch():
                self._run_user_kernel(instruction.step, buffers, job)

    def _run_user_kernel(self, step: KernelStep, buffers: list[Memory], job: Job) -> None:
        try:
            kernel, _ = _cached(self._programs, step.program, self.compile_program, job)
            _take_output()  # Compilers print too.
            self.launch_program(kernel, step, buffers)
        except Error as error:
            error.step = step.index
            if isinstance(error, KernelFault) and (output := _take_output()):
                error.log = output
                error.reason += f": {output.strip().splitlines()[-1]}" if output.strip() else ""
            raise
        room = CAPACITY - sum(len(each.text) for each in job.printed)
        if text := _take_output()[:room]:
            job.printed.append(Printed(step.index, text))


def _cached(cache: LRUCache[Any, Any], key: Any, make: Callable[[Any], Any], job: Job) -> Any:
    try:
        return cache[key]
    except KeyError:
        since = time.perf_counter()
        made = cache[key] = make(key)
        job.build_s += time.perf_counter() - since
        return made


def _take_output() -> str:
    _libc.fflush(None)
    return take_transcript(sys.stdout.fileno())
