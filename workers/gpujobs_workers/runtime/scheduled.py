"""Engines that carry out a schedule of kernel launches."""

import abc
import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

import numpy as np

from gpujobs.core.errors import KernelFault, OutOfMemory, RunFailed, WorkerLost
from gpujobs.core.graph import FIRST_ARRAY, Graph
from gpujobs.core.programs import Program
from gpujobs_kernels import instructions as do
from gpujobs_kernels.ir import Draw
from gpujobs_kernels.lowering import lower
from gpujobs_kernels.schedule import Schedule
from gpujobs_kernels.settle import EVICTOR_BYTES, settle
from gpujobs_workers.ipc.messages import Built
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.engine import Joint, Routine
from gpujobs_workers.runtime.launcher import Launcher
from gpujobs_workers.runtime.primitives import Kernel, Memory, Primitives
from gpujobs_workers.runtime.replay import Replay, can_replay


class ScheduledEngine(Primitives[Memory, Kernel]):
    launcher: Launcher[Memory, Any] | None = None
    """Only a confined worker has one."""

    @abc.abstractmethod
    def new_launcher(self) -> Launcher[Memory, Any]: ...

    def admit_users_code(self) -> None:
        self.launcher = self.new_launcher()

    def build(self, program: Program, names: Sequence[str]) -> Built:
        assert self.launcher
        return self.launcher.build(program, names)

    def prepare(self, graph: Graph) -> Routine | Joint:
        schedule = lower(graph, self.target)
        self.require(schedule.peak_bytes)
        if schedule.largest_bytes > self.largest_buffer_bytes:
            raise OutOfMemory(
                f"the job needs a buffer of {schedule.largest_bytes:,} bytes, "
                f"but the device's largest is {self.largest_buffer_bytes:,}"
            )
        return Replay(self, schedule) if can_replay(schedule) else lambda job: _Interpreter(self, schedule, job).run()


class _Interpreter(Generic[Memory, Kernel]):
    def __init__(self, engine: ScheduledEngine[Memory, Kernel], schedule: Schedule, job: RunContext) -> None:
        self._engine = engine
        self._schedule = schedule
        self._job = job
        self._slots: dict[int, Memory] = {}
        self._kept: dict[int, Memory] = {}
        self._mapped: list[Memory] = []
        """Memory that is not from the pool, which has to outlast the queued work that uses it."""
        self._settling: list[tuple[do.Launch, list[Memory]]] = []
        self._read_clock: Callable[[], float] = lambda: 0.0

    def run(self) -> None:
        engine, launcher = self._engine, self._engine.launcher
        if launcher:
            launcher.begin(self._job)
        try:
            with engine.working():
                try:
                    self._stages(self._schedule.stages)
                finally:
                    self._slots.clear()
                    if launcher:
                        launcher.guards.release_all()
        except Exception as error:
            if launcher and not isinstance(error, KernelFault | WorkerLost):
                launcher.guards.trim()
            raise engine.busy(self._schedule.peak_bytes) if isinstance(error, MemoryError) else error from None
        if launcher:
            launcher.guards.bound()
        for position, keeping in enumerate(self._job.staying):
            assert keeping.copy is not None
            memory = engine.copies[keeping.copy] = self._kept[position]
            if keeping.shared:
                self._job.exported.append(engine.export(memory))

    def _stages(self, stages: Sequence[do.Stage]) -> None:
        engine, slots, kept = self._engine, self._slots, self._schedule.kept
        for allocate, instruction, free in stages:
            for slot, nbytes in allocate:
                if slot in kept and self._job.staying[kept[slot]].shared:
                    slots[slot] = engine.allocate_shared(nbytes)
                    self._mapped.append(slots[slot])
                else:
                    slots[slot] = engine.allocate(nbytes)
            self._perform(instruction)
            for slot in free:
                del slots[slot]
                if engine.launcher:
                    engine.launcher.guards.release(slot)

    def _perform(self, instruction: do.Instruction) -> None:
        engine, job = self._engine, self._job
        if isinstance(instruction, do.Attach):
            self._slots[instruction.slots[0]] = self._attach(instruction.array)
            return
        if isinstance(instruction, do.UserLaunch):
            assert engine.launcher
            clock = self._clock if instruction.is_timed else contextlib.nullcontext
            engine.launcher.run(instruction, self._slots, job, clock)
            return
        buffers = [self._slots[slot] for slot in instruction.slots]
        match instruction:
            case do.Launch():
                self._launch(instruction, buffers)
            case do.Upload(input=source):
                engine.upload(buffers[0], source.elements(job.blocks[source.block], instruction.dtype))
            case do.Download():
                engine.download(buffers[0], job.outputs[instruction.position])
            case do.Gemm():
                engine.gemm(instruction, buffers)
            case do.LibraryCall():
                engine.call_library(instruction, buffers)
            case do.Infer():
                engine.infer(instruction, buffers, job)
            case do.Keep():
                self._kept[instruction.position] = buffers[0]
            case do.Refuse():
                engine.download(buffers[0], flag := np.zeros(1, np.uint8))
                engine.wait()
                if flag[0]:
                    raise RunFailed(instruction.reason, step=instruction.step)
            case do.Loop():
                self._loop(instruction)
            case do.Timed():
                self._time(instruction)

    def _attach(self, position: int) -> Memory:
        engine, array = self._engine, self._job.run.arrays[position]
        if array.copy in engine.copies:
            return engine.copies[array.copy]
        memory = engine.attach(array, self._job.blocks[FIRST_ARRAY + position])
        self._mapped.append(memory)
        if array.copy is not None:
            engine.copies[array.copy] = memory
        return memory

    def _launch(self, launch: do.Launch, buffers: Sequence[Memory]) -> None:
        if launch.is_random:
            numbers = tuple(_key(self._job.entropy(n.seed)) if isinstance(n, Draw) else n for n in launch.numbers)
            launch = dataclasses.replace(launch, numbers=numbers)
        self._engine.launch(self._engine.kernel(launch.source, self._job.ran), launch, buffers)

    def _loop(self, loop: do.Loop) -> None:
        slots, passes = self._slots, self._job.passes
        pairs = list(zip(loop.slots[::2], loop.slots[1::2], strict=True))
        passes.append(0)
        for passes[-1] in range(loop.count):
            if passes[-1]:
                for state, following in pairs:
                    slots[state], slots[following] = slots[following], slots[state]
            self._stages(loop.stages)
        passes.pop()

    def _time(self, timed: do.Timed) -> None:
        engine = self._engine
        evictor = engine.allocate(EVICTOR_BYTES if timed.cold_cache else 4)
        self._settling = [(launch, [evictor]) for launch in settle(engine.target, timed.cold_cache)]

        def once_ms() -> float:
            with contextlib.nullcontext() if timed.has_own_clock else self._clock():
                self._stages(timed.stages)
            engine.wait()
            return self._read_clock()

        engine.benchmark(self._job, timed.step, timed.count, once_ms)
        self._settling = []

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        for launch, buffers in self._settling:
            self._launch(launch, buffers)
        self._engine.start_clock()
        yield
        self._read_clock = self._engine.stop_clock()


def _key(entropy: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(entropy).encode(), digest_size=8).digest(), signed=True)
