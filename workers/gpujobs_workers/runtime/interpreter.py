"""Carries out one job's schedule, instruction by instruction."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

import numpy as np

from gpujobs.core.dtypes import ITEMSIZE
from gpujobs.core.graph import FIRST_ARRAY
from gpujobs_kernels import instructions as do
from gpujobs_kernels.ir import Draw, Parameter, Scalar, Shifted
from gpujobs_kernels.settle import EVICTOR_BYTES, settle
from gpujobs_workers.runtime.checks import PendingChecks
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.launcher import Launcher, Relaunch
from gpujobs_workers.runtime.primitives import Memory, Primitives
from gpujobs_workers.runtime.staging import StagedSchedule, StagingArea


class Interpreter(Generic[Memory]):
    _settling: Sequence[tuple[do.Launch, list[Memory]]] = ()
    _read_clock: Callable[[], float]
    _relaunches: dict[int, Relaunch]
    """In a guarded loop, the kernels that have had their first launch, by their instructions' ids."""

    def __init__(
        self,
        engine: Primitives[Memory, Any],
        launcher: Launcher[Memory, Any] | None,
        staging: StagingArea[Memory],
        checks: PendingChecks[Memory],
        staged: StagedSchedule,
        job: RunContext,
        slots: dict[int, Memory],
    ) -> None:
        self._engine = engine
        self._launcher = launcher
        self._staging = staging
        self._checks = checks
        self._staged = staged
        self._job = job
        self._slots = slots
        self._kept: dict[int, Memory] = {}
        self._mapped: list[Memory] = []
        """Memory that is not from the pool, which has to outlast the queued work that uses it."""

    def run(self) -> None:
        """Queue the job's work on the device."""
        if not self._staged.has_run:
            self._engine.compile_missing(self._staged.schedule.sources, self._job.ran)
            self._staged.has_run = True
        if self._launcher:
            self._launcher.begin(self._job)
        try:
            self._run_stages(self._staged.stages)
        finally:
            self._slots.clear()

    def hand_over_kept(self) -> None:
        """Register the values that the job keeps on the device as copies of stored arrays.

        Call this after it succeeds.
        """
        for position, kept in enumerate(self._job.staying):
            assert kept.copy is not None
            memory = self._engine.copies[kept.copy] = self._kept[position]
            if kept.shared:
                self._job.exported.append(self._engine.export(memory))

    def _run_stages(self, stages: Sequence[do.Stage]) -> None:
        engine, slots, kept = self._engine, self._slots, self._staged.schedule.kept
        for allocate, instruction, free in stages:
            for slot, nbytes in allocate:
                if slot in kept and self._job.staying[kept[slot]].shared:
                    slots[slot] = engine.allocate_shared(nbytes)
                    self._mapped.append(slots[slot])
                else:
                    slots[slot] = engine.allocate(nbytes)
            if type(instruction) in _NEEDING_CHECKED_VALUES:
                self._checks.settle()
            _HANDLERS[type(instruction)](self, instruction)
            for slot in free:
                del slots[slot]
                if self._launcher:
                    self._launcher.guards.release(slot)

    def _buffers(self, instruction: do.Instruction) -> list[Memory]:
        return list(map(self._slots.__getitem__, instruction.slots))

    def _attach(self, attach: do.Attach) -> None:
        engine, array = self._engine, self._job.run.arrays[attach.array]
        if array.copy in engine.copies:
            memory = engine.copies[array.copy]
        else:
            memory = engine.attach(array, self._job.blocks[FIRST_ARRAY + attach.array])
            self._mapped.append(memory)
            if array.copy is not None:
                engine.copies[array.copy] = memory
        self._slots[attach.slots[0]] = memory

    def _upload(self, upload: do.Upload) -> None:
        engine, source, memory = self._engine, upload.input, self._slots[upload.slots[0]]
        if not self._job.run.pieces:
            engine.upload(memory, source.elements(self._job.blocks[source.block], upload.dtype))
            return
        for at, piece in self._job.pieces(source.block, source.start, source.count * ITEMSIZE[upload.dtype]):
            engine.upload(engine.part(memory, at, len(piece)), np.frombuffer(piece, np.uint8))

    def _download(self, download: do.Download) -> None:
        self._staging.download_other(self._slots[download.slots[0]], self._job, download.position)

    def _launch(self, launch: do.Launch, buffers: Sequence[Memory] | None = None) -> None:
        if launch.late:
            launch = do.Launch(launch.slots, self._bound(launch), launch.source, launch.groups, launch.threads)
        kernel = self._engine.kernel(launch.source, self._job.ran)
        self._engine.launch(kernel, launch, self._buffers(launch) if buffers is None else buffers)

    def _bound(self, launch: do.Launch) -> tuple[int, ...]:
        """Return the launch's numbers, with this job's scalars, offsets and random keys among them."""
        numbers = list(launch.numbers)
        for position in launch.late:
            numbers[position] = self._number(numbers[position])
        return tuple(numbers)

    def _number(self, parameter: Parameter) -> int:
        if isinstance(parameter, Scalar):
            block, start, end = parameter
            return int.from_bytes(self._job.blocks[block][start:end], "little", signed=True)
        if isinstance(parameter, Shifted):
            return parameter.offset + sum(self._number(scalar) * unit for scalar, unit in parameter.shifts)
        return _key(self._job.entropy(parameter.seed)) if isinstance(parameter, Draw) else parameter

    def _launch_users(self, launch: do.UserLaunch) -> None:
        assert self._launcher
        clock = self._clock if launch.is_timed else None
        is_last = launch is self._staged.last_launch
        before_wait = functools.partial(self._run_stages, self._staged.tail) if is_last else None
        self._launcher.run(launch, self._slots, self._job, clock, before_wait)

    def _guard_loop(self, loop: do.GuardedLoop) -> None:
        assert self._launcher
        self._relaunches = {}
        with self._launcher.guarding(loop, self._slots, self._job):
            self._run_stages(loop.stages)
        self._relaunches = {}  # They refer to buffers.

    def _launch_in_loop(self, launch: do.LoopLaunch) -> None:
        if relaunch := self._relaunches.get(id(launch)):
            relaunch()
            return
        assert self._launcher
        run_guarded = functools.partial(self._run_stages, launch.stages)
        relaunch = self._launcher.run_first(launch, self._slots, self._job, run_guarded)
        if not launch.step.sanitize:  # Otherwise every launch is checked.
            self._relaunches[id(launch)] = relaunch

    def _zero(self, zero: do.Zero) -> None:
        self._engine.zero(self._slots[zero.slots[0]], zero.nbytes)

    def _gemm(self, gemm: do.Gemm) -> None:
        if isinstance(gemm.a.offset, Shifted) or isinstance(gemm.b.offset, Shifted):
            a, b = (operand._replace(offset=self._number(operand.offset)) for operand in (gemm.a, gemm.b))
            gemm = dataclasses.replace(gemm, a=a, b=b)
        self._engine.gemm(gemm, self._buffers(gemm))

    def _call_library(self, call: do.LibraryCall) -> None:
        self._engine.call_library(call, self._buffers(call))

    def _infer(self, infer: do.Infer) -> None:
        self._engine.infer(infer, self._buffers(infer), self._job)

    def _keep(self, keep: do.Keep) -> None:
        self._kept[keep.position] = self._slots[keep.slots[0]]

    def _refuse(self, refuse: do.Refuse) -> None:
        self._checks.add(refuse, self._slots[refuse.slots[0]])

    def _loop(self, loop: do.Loop) -> None:
        slots, passes = self._slots, self._job.passes
        pairs = list(zip(loop.slots[::2], loop.slots[1::2], strict=True))
        passes.append(0)
        for passes[-1] in range(loop.count):
            if passes[-1]:
                for state, following in pairs:
                    slots[state], slots[following] = slots[following], slots[state]
            self._run_stages(loop.stages)
        passes.pop()

    def _time(self, timed: do.Timed) -> None:
        engine = self._engine
        evictor = engine.allocate(EVICTOR_BYTES if timed.cold_cache else 4)
        self._settling = [(launch, [evictor]) for launch in settle(engine.target, timed.cold_cache)]

        def once_ms() -> float:
            with contextlib.nullcontext() if timed.has_own_clock else self._clock():
                self._run_stages(timed.stages)
            self._checks.settle()
            engine.wait()
            self._job.is_rerun = True
            return self._read_clock()

        engine.benchmark(self._job, timed.step, timed.count, once_ms)
        self._settling = ()
        self._job.is_rerun = False

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        for launch, buffers in self._settling:
            self._launch(launch, buffers)
        self._engine.start_clock()
        yield
        self._read_clock = self._engine.stop_clock()


_NEEDING_CHECKED_VALUES = frozenset({do.LibraryCall, do.UserLaunch, do.GuardedLoop, do.LoopLaunch, do.Infer, do.Loop})
"""These run others' code, which might fail or hang on values that a check is about to refuse, or run for long."""

_HANDLERS: dict[type[do.Instruction], Callable[[Any, Any], None]] = {
    do.Attach: Interpreter._attach,
    do.Upload: Interpreter._upload,
    do.Download: Interpreter._download,
    do.Launch: Interpreter._launch,
    do.UserLaunch: Interpreter._launch_users,
    do.GuardedLoop: Interpreter._guard_loop,
    do.LoopLaunch: Interpreter._launch_in_loop,
    do.Zero: Interpreter._zero,
    do.Gemm: Interpreter._gemm,
    do.LibraryCall: Interpreter._call_library,
    do.Infer: Interpreter._infer,
    do.Keep: Interpreter._keep,
    do.Refuse: Interpreter._refuse,
    do.Loop: Interpreter._loop,
    do.Timed: Interpreter._time,
}


def _key(entropy: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(entropy).encode(), digest_size=8).digest(), signed=True)
