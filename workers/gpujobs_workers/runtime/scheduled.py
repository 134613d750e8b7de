"""Engines that carry out a schedule of kernel launches."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

from gpujobs.core.errors import Error, KernelFault, OutOfMemory, WorkerLost
from gpujobs.core.graph import Graph
from gpujobs.core.programs import Program
from gpujobs_kernels.lowering import lower
from gpujobs_workers.ipc.messages import Built, Request, Run, RunResult
from gpujobs_workers.runtime.checks import PendingChecks
from gpujobs_workers.runtime.context import RunContext
from gpujobs_workers.runtime.engine import Routine
from gpujobs_workers.runtime.interpreter import Interpreter
from gpujobs_workers.runtime.launcher import Launcher
from gpujobs_workers.runtime.primitives import Kernel, Memory, Primitives
from gpujobs_workers.runtime.staging import AREA_BYTES, StagedSchedule, StagingArea


class _Routine:
    def __init__(self, engine: "ScheduledEngine[Any, Any]", staged: StagedSchedule) -> None:
        self._engine = engine
        self.staged = staged

    def __call__(self, job: RunContext) -> None:
        self._engine.carry_out([(self.staged, job)])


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

    def prepare(self, graph: Graph) -> Routine:
        schedule = lower(graph, self.target)
        self.require(schedule.peak_bytes)
        if schedule.largest_bytes > self.largest_buffer_bytes:
            raise OutOfMemory(
                f"the job needs a buffer of {schedule.largest_bytes:,} bytes, "
                f"but the device's largest is {self.largest_buffer_bytes:,}"
            )
        return _Routine(self, StagedSchedule(schedule))

    def run_together(self, calls: Sequence[tuple[Request, list[memoryview]]]) -> list[tuple[RunResult, bytearray]]:
        if self.launcher:  # A user's kernel has a wait of its own, so that a fault has a culprit.
            return []
        work, input_bytes, output_bytes = [], 0, 0
        try:
            for run, blocks in calls:
                if not isinstance(run, Run) or len(blocks[0]):
                    break
                _, layout, routine = self.prepared(run)
                assert isinstance(routine, _Routine)
                input_bytes += routine.staged.input_bytes
                output_bytes += routine.staged.output_bytes
                if routine.staged.schedule.kept or input_bytes > AREA_BYTES or output_bytes > AREA_BYTES:
                    break
                work.append((routine.staged, RunContext(run, blocks[1:], layout, None)))
            if work:
                self.carry_out(work)
        except (KernelFault, WorkerLost):
            raise
        except Error:  # They have changed nothing, and the one that failed will do so again by itself.
            return []
        return [(job.ran, job.inline) for _, job in work]

    def carry_out(self, work: Sequence[tuple[StagedSchedule, RunContext]]) -> None:
        """Run jobs with one upload, one download and one wait between them."""
        launcher, staging, checks = self.launcher, self._staging, self._checks
        interpreters: list[Interpreter[Memory]] = []
        try:
            with self.working():
                try:
                    for (staged, job), slots in zip(work, staging.upload(work), strict=True):
                        interpreters.append(Interpreter(self, launcher, staging, checks, staged, job, slots))
                        interpreters[-1].run()
                    staging.download()
                    checks.settle()
                except MemoryError:
                    checks.settle()  # An earlier step's error comes first.
                    raise
                finally:
                    if launcher:
                        launcher.guards.release_all()
            staging.deliver()
        except Exception as error:
            if launcher and not isinstance(error, KernelFault | WorkerLost):
                launcher.guards.trim()
            if isinstance(error, MemoryError):
                raise self.busy(max(staged.schedule.peak_bytes for staged, _ in work)) from None
            raise
        finally:
            staging.clear()
            checks.clear()
        if launcher:
            launcher.guards.bound()
        if work[0][0].schedule.kept:
            interpreters[0].hand_over_kept()

    @functools.cached_property
    def _staging(self) -> StagingArea[Memory]:
        return StagingArea(self)

    @functools.cached_property
    def _checks(self) -> PendingChecks[Memory]:
        return PendingChecks(self)
