"""Builds users' kernels, launches them between guards, and reports what they did."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from cachetools import LRUCache

from gpujobs.core.dtypes import Shape
from gpujobs.core.errors import Error, InvalidLaunch, KernelFault, TooLarge, Unsupported
from gpujobs.core.graph import LITERALS, KernelStep
from gpujobs.core.profiles import Counters, Profile
from gpujobs.core.programs import Program
from gpujobs_kernels.instructions import GuardedLoop, LoopLaunch, UserLaunch
from gpujobs_workers.ipc.messages import Analysis, Built, Printed
from gpujobs_workers.ipc.transcript import LONGEST, note_step, take_own_transcript
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.guards import Guarded, Guards, Regions
from gpujobs_workers.runtime.primitives import Memory, Primitives
from gpujobs_workers.runtime.profiles import NoCounters, with_notes
from gpujobs_workers.runtime.programs import check_length
from gpujobs_workers.runtime.sanitizer import MOST_BYTES, HostArgument, HostBuffer

Module = TypeVar("Module")
Clock = Callable[[], contextlib.AbstractContextManager[None]]
Relaunch = Callable[[], None]
"""Queues a kernel again, on the buffers that its slots have now, and does not wait."""


class Launcher(abc.ABC, Generic[Memory, Module]):
    def __init__(self, engine: Primitives[Memory, Any], regions: Regions[Memory]) -> None:
        self._engine = engine
        self.guards = Guards(engine, regions)
        self._modules: LRUCache[str, Module] = LRUCache(64)
        self._built: LRUCache[tuple[Program, Sequence[str]], Built] = LRUCache(4)
        """The latest builds, for the jobs that asked for one while it was under way."""

    @abc.abstractmethod
    def compile(self, program: Program, names: Sequence[str]) -> Built: ...

    @abc.abstractmethod
    def load(self, binary: memoryview) -> Module: ...

    @abc.abstractmethod
    def watching(self, step: KernelStep, buffers: Sequence[Guarded[Memory]]) -> contextlib.AbstractContextManager[None]:
        """Return a context for a launch and its wait, which raises `KernelFault` if the kernel crashed."""

    @abc.abstractmethod
    def launch(
        self, module: Module, step: KernelStep, arguments: Sequence[Any], constants: Sequence[Memory], clock: Clock
    ) -> None:
        """Launch the kernel, with `clock` around it alone. Each argument is a buffer, the bytes of a value, or None."""

    @abc.abstractmethod
    def profile(self, module: Module, step: KernelStep) -> Profile:
        """Describe a launch that has been made, but for its counters."""

    def read_counters(self, replay: Callable[[Clock], None]) -> Counters:
        """Measure a launch. Each call of `replay` makes it again, inside the context that it is given."""
        raise NoCounters("OpenCL has no way to read them")

    def bind(self, module: Module, launch: LoopLaunch, arguments: list[Any], slots: Mapping[int, Memory]) -> Relaunch:
        """Prepare for many launches that differ only in their buffers. `arguments` has the values."""

        def relaunch() -> None:
            for buffer, slot in zip(launch.buffers, launch.slots, strict=False):
                arguments[buffer.position] = slots[slot]
            constants = [slots[slot] for slot in launch.slots[len(launch.buffers) :]]
            self.launch(module, launch.step, arguments, constants, contextlib.nullcontext)

        return relaunch

    def sanitize(
        self, module: Module, step: KernelStep, arguments: Sequence[HostArgument], constants: Sequence[Memory]
    ) -> str:
        """Replay the launch under a tool that looks for bugs, and return the tool's name if it finds nothing."""
        raise Unsupported("this device has no sanitizer", field="sanitize")

    def build(self, program: Program, names: Sequence[str]) -> Built:
        if (program, names) not in self._built:
            built = self.compile(program, names)
            check_length(built.binary)
            self._built[program, names] = built
        return self._built[program, names]

    def begin(self, job: RunContext) -> None:
        """Unload the job's programs that have variables, so that every job starts with their initial values."""
        for build in job.run.builds:
            if build.has_variables:
                self._modules.pop(build.key, None)

    def run(
        self,
        launch: UserLaunch,
        slots: MutableMapping[int, Memory],
        job: RunContext,
        clock: Clock | None,
        before_wait: Callable[[], None] | None,
    ) -> None:
        """Launch a kernel between guards, and wait for it. `before_wait` may queue more work behind it."""
        step = launch.step
        note_step(step.index)
        try:
            module = self._module(step.build, job)
            arguments = _values(step, job)
            if step.sanitize and not job.is_rerun:
                constants = [slots[slot] for slot in launch.constants]
                tool = self.sanitize(module, step, self._on_host(launch, arguments, slots), constants)
                _add_analysis(job, Analysis(step.index, sanitized_by=tool))
            if step.profile and not job.is_rerun:
                _add_analysis(job, Analysis(step.index, profile=self._profile(launch, slots, job)))
            self._launch_guarded(module, launch, arguments, slots, clock or contextlib.nullcontext, before_wait)
        except Error as error:
            raise attributed(error, step) from None
        finally:
            note_step(None)
        _report_output(step, job.ran.printed, replaces=launch.is_timed)

    @contextlib.contextmanager
    def guarding(self, loop: GuardedLoop, slots: MutableMapping[int, Memory], job: RunContext) -> Iterator[None]:
        """Return a context for a whole loop, in which its buffers lie between guards."""
        # If one of the kernels crashes, a null pointer is the first suspect.
        step = max(loop.steps, key=lambda step: any(argument.is_null for argument in step.arguments))
        buffers = [self.guards.lay(passed, slots) for passed in loop.buffers]
        take_own_transcript()
        note_step(step.index)
        try:
            with self.watching(step, buffers):
                try:
                    yield
                except KernelFault:
                    raise
                except Exception:  # After a kernel's fault, any later call of the driver or a library can fail.
                    self._inspect_each(buffers)
                    raise
                self._inspect_each(buffers)
        except KernelFault as fault:
            raise attributed(fault, step) from None
        finally:
            note_step(None)
        self.guards.follow(buffers, slots)
        _report_output(step, job.ran.printed, replaces=False)

    def run_first(
        self, launch: LoopLaunch, slots: Mapping[int, Memory], job: RunContext, run_guarded: Callable[[], None]
    ) -> Relaunch:
        """Make a kernel's first launch in a loop, by `run_guarded`. Return the function that makes the others."""
        step = launch.step
        self._engine.wait()  # What the loop's other kernels do and print is not this launch's.
        _report_output(step, job.ran.printed, replaces=False)
        run_guarded()
        note_step(step.index)
        return self.bind(self._module(step.build, job), launch, _values(step, job), slots)

    def _launch_guarded(
        self,
        module: Module,
        launch: UserLaunch,
        arguments: list[Any],
        slots: MutableMapping[int, Memory],
        clock: Clock,
        before_wait: Callable[[], None] | None = None,
    ) -> None:
        buffers = [self.guards.lay(passed, slots) for passed in launch.buffers]
        for buffer in buffers:
            arguments[buffer.passed.position] = buffer.memory
        take_own_transcript()  # This discards anything that the driver, or a replay, has printed.
        with self.watching(launch.step, buffers):
            self.launch(module, launch.step, arguments, [slots[slot] for slot in launch.constants], clock)
            self.guards.inspect(buffers, before_wait)

    def _profile(self, launch: UserLaunch, slots: MutableMapping[int, Memory], job: RunContext) -> Profile:
        """Replay a launch to describe it. Each replay has fresh buffers, and the job's variables are left alone."""
        step = launch.step
        module = self.load(job.binary(step.build))
        replay = functools.partial(self._launch_guarded, module, launch, _values(step, job), slots)
        replay(contextlib.nullcontext)  # This finds any fault before a profiler is in the way.
        profile = with_notes(self.profile(module, step))
        try:
            profile["counters"] = self.read_counters(replay)
        except NoCounters as reason:
            profile["notes"].append(f"Hardware counters were not read: {reason}.")
        return profile

    def _inspect_each(self, buffers: Sequence[Guarded[Memory]]) -> None:
        self._engine.wait()
        for buffer in buffers:
            self.guards.inspect([buffer])

    def _on_host(self, launch: UserLaunch, values: Sequence[Any], slots: Mapping[int, Memory]) -> list[HostArgument]:
        """Return the launch's arguments, with a copy of what each buffer holds before it."""
        if (nbytes := sum(passed.type.nbytes for passed in launch.buffers)) > MOST_BYTES:
            reason = f"the buffers hold {nbytes:,} bytes, and the most is {MOST_BYTES:,}; sanitize a smaller case"
            raise TooLarge(reason, field="sanitize")
        arguments = list(values)
        for passed in launch.buffers:
            contents = np.zeros(passed.type.nbytes, np.uint8)
            if passed.source is not None and contents.size:
                self._engine.download(slots[passed.source], contents)
                self._engine.wait()
            arguments[passed.position] = HostBuffer(passed, contents.tobytes())
        return arguments

    def _module(self, key: str, job: RunContext) -> Module:
        if key not in self._modules:
            self._modules[key] = self.load(job.binary(key))
        return self._modules[key]


def check_sizes(field: str, sizes: Shape, limits: Sequence[int], total: int | None = None) -> None:
    for axis, (size, limit) in enumerate(zip(sizes, limits, strict=False)):
        if size > limit:
            raise InvalidLaunch(f"got {size:,} on axis {axis}, but this device allows {limit:,}", field=field)
    if total is not None and math.prod(sizes) > total:
        raise InvalidLaunch(
            f"got {math.prod(sizes):,} threads in a group, but this kernel on this device allows {total:,}", field=field
        )


def in_three(sizes: Shape) -> Shape:
    return (*sizes, 1, 1, 1)[:3]


def attributed(error: Error, step: KernelStep) -> Error:
    """Add the step to an error. For a fault, also add what the kernel printed before it."""
    error.step, error.phase = step.index, error.phase or "run"
    if isinstance(error, KernelFault) and (output := take_own_transcript()).strip():
        error.log = output
        error.reason += f"; it printed: {output.strip().splitlines()[-1][:1000]}"
    return error


def _values(step: KernelStep, job: RunContext) -> list[Any]:
    """Return the bytes of each argument that is passed by value, and None for each other."""
    literals = job.blocks[LITERALS]
    return [each.by_value and bytes(literals[each.by_value[0] : each.by_value[1]]) for each in step.arguments]


def _add_analysis(job: RunContext, analysis: Analysis) -> None:
    if analysis not in job.ran.analyses[-1:]:  # A loop's passes all have the same.
        job.ran.analyses += (analysis,)


def _report_output(step: KernelStep, printed: list[Printed], *, replaces: bool) -> None:
    if text := take_own_transcript():
        if printed and printed[-1].step == step.index:  # A timed kernel reports one run, and a repeated one all.
            text = ("" if replaces else printed[-1].text) + text
            printed.pop()
        if text := text[: LONGEST - sum(len(each.text) for each in printed)]:
            printed.append(Printed(step.index, text))
