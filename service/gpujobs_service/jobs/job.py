"""A job: what it was asked, how far it has come, and its record."""

import asyncio
import copy
import logging
import random
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import NamedTuple

from gpujobs.core.check.plan import Resolved
from gpujobs.core.errors import Cancelled, Error, RunFailed
from gpujobs.core.graph import TensorType
from gpujobs.core.options import JobOptions
from gpujobs.core.records import (
    BatchReport,
    Encoding,
    JobRecord,
    Kept,
    Output,
    Report,
    Status,
    Timing,
    Timings,
    Tuning,
    problem,
)
from gpujobs.core.wire.answer import describe_output
from gpujobs.core.wire.request import Submission
from gpujobs_service.jobs.plan_cache import PreparedPlan
from gpujobs_service.registry.models import StoredModel
from gpujobs_service.registry.promises import Promise, Snapshot
from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.memory.buffers import Block, ResourceScope
from gpujobs_workers.scheduling.call import CallContext
from gpujobs_workers.scheduling.execution import Execution, Pieces

log = logging.getLogger("gpujobs")

_TIME_DIGITS = 14


class RequestBody(NamedTuple):
    content_type: str
    query: str
    body: Block


class Work:
    """All that a job needs in order to run. The runner fills it in, and it is dropped when the job ends."""

    submission: Submission | None = None
    """None until the request has been read, and for one that is so large that a converter reads it."""
    is_long = False
    """Whether it has so many steps that a converter checks it, although its request is small."""
    options: JobOptions
    array_ids: Sequence[str] = ()
    arrays: Snapshot | None = None
    """The values that those ids had when the job was accepted."""
    saved_arrays: Snapshot | None = None
    """The same, for a job that was accepted before a restart."""
    models: Mapping[str, StoredModel] = {}
    triton_programs: Mapping[str, str] = {}
    """The id of each Triton program, by the build that lists its kernels."""
    resolved: Resolved | None = None
    prepared: PreparedPlan
    """The plan that the job starts with."""
    executed: PreparedPlan
    """The plan that was run last. It is another only if the job is cut into segments."""
    literals: Block = b""
    pieces: Pieces = ()
    promises: Sequence[Promise] = ()
    has_dependencies = False
    """Whether it still has to wait for other jobs."""
    execution: Execution | None = None

    def __init__(self, request: RequestBody, resources: ResourceScope, claims: ResourceScope | None = None) -> None:
        self.request = request
        self.body = request.body
        self.resources = resources
        """What one attempt at the job uses."""
        self.claims = claims or resources
        """What lasts through all attempts: its arrays, models, literals and promises."""


class Job:
    """Ids begin with the time, so they sort by age."""

    work: Work = None  # type: ignore[assignment]
    """It is there from when the request has been taken in until the job is over."""
    op: str | None = None
    label: str | None = None
    device: str | None = None
    encoding: Encoding = "list"
    is_durable = is_over = is_cancelled = False
    output_names: Sequence[str] = ()
    output_types: Sequence[TensorType] = ()
    kept: Sequence[Kept] = ()
    batch: BatchReport | None = None
    tuning: Mapping[int, Tuning] = {}
    error: Error | None = None
    total_s: float | None = None
    task: asyncio.Task[object] | None = None
    """Set while the job can be cancelled."""
    _over: asyncio.Event | None = None

    def __init__(self, owner: str, job_id: str | None = None) -> None:
        self.id = job_id or "%014x%010x" % (time.time_ns() // 1000, random.getrandbits(40))  # noqa: UP031
        self.owner = owner
        self.context = CallContext(0, None, owner)
        self.since = time.monotonic()
        if job_id:
            self.since -= max(time.time() - arrival_of(job_id), 0)

    @property
    def outcome(self) -> Status:
        return "succeeded" if self.error is None else "cancelled" if isinstance(self.error, Cancelled) else "failed"

    @property
    def status(self) -> Status:
        return self.outcome if self.is_over else "running" if self.context.is_running else "queued"

    def settle(self, error: Error | None) -> None:
        """Fix the outcome, which is not shown until the job is over."""
        self.total_s = time.monotonic() - self.since
        if error:
            self.error = copy.copy(error)  # A copy has no traceback, which would keep the job's buffers.
            self.output_names = self.output_types = self.kept = ()

    def end(self) -> None:
        self.is_over = True
        self.context.on_start = None
        self.work = None  # type: ignore[assignment]
        if self._over:
            self._over.set()

    async def wait(self) -> None:
        if not self.is_over:
            self._over = self._over or asyncio.Event()
            await self._over.wait()

    def cancel(self) -> None:
        """A job that is already storing its results goes on to its end."""
        if self.task and not self.is_cancelled:
            self.task.cancel()
        self.is_cancelled = True

    def record(self, *, is_final: bool = False) -> JobRecord:
        is_final, context = is_final or self.is_over, self.context
        total_s = self.total_s or time.monotonic() - self.since
        outputs: list[Output] = []
        for name, tensor in zip(self.output_names, self.output_types, strict=True) if is_final else ():
            outputs.append(describe_output(name, tensor))
        timing: Timing = {
            "queue_ms": _ms(context.queued_s if is_final or context.is_running else total_s),
            "build_ms": _ms(context.build_s),
            "run_ms": _ms(context.worked_s - context.build_s),
            "total_ms": _ms(total_s),
        }
        return {
            "id": self.id,
            "status": self.outcome if is_final else self.status,
            "device": self.device,
            "op": self.op,
            "label": self.label,
            "outputs": outputs,
            "kept": list(self.kept) if is_final else [],
            "reports": _with_tuning(_reports(context.result, self.batch), self.tuning) if is_final else [],
            "timing": timing,
            "error": problem(self.error, self.id) if is_final and self.error else None,
        }


class Cancellable:
    """Inside this context, `Job.cancel` interrupts whatever is awaited, and `Cancelled` comes out."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    def __enter__(self) -> None:
        if self._job.is_cancelled:
            raise Cancelled("the job was cancelled")
        self._job.task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        job = self._job
        task, job.task = job.task, None
        if kind is asyncio.CancelledError and job.is_cancelled and task and not task.uncancel():
            raise Cancelled("the job was cancelled") from None


def arrival_of(job_id: str) -> float:
    return int(job_id[:_TIME_DIGITS], 16) / 1e6


def as_error(exception: Exception) -> Error:
    """Even a fault of the service's own has to end its job."""
    if isinstance(exception, Error):
        return exception
    log.error("a job met an unexpected error", exc_info=exception)
    return RunFailed(f"the service met an unexpected {type(exception).__name__}, which its log describes")


def _reports(result: RunResult | None, batch: BatchReport | None) -> list[Report]:
    if batch:
        return [Report(step=0, batch=batch)]
    if result is None or not (result.printed or result.timed or result.analyses):
        return []
    reports = {printed.step: Report(step=printed.step, stdout=printed.text) for printed in result.printed}
    for timed in result.timed:
        reports.setdefault(timed.step, Report(step=timed.step))["benchmark"] = Timings(
            median_ms=timed.median_ms, min_ms=timed.min_ms, max_ms=timed.max_ms, count=timed.count, alone=timed.alone
        )
    for analysis in result.analyses:
        report = reports.setdefault(analysis.step, Report(step=analysis.step))
        if analysis.sanitized_by:
            report["sanitized_by"] = analysis.sanitized_by
        if analysis.profile:
            report["profile"] = analysis.profile
    return [reports[step] for step in sorted(reports)]


def _with_tuning(reports: list[Report], tuning: Mapping[int, Tuning]) -> list[Report]:
    if not tuning:
        return reports
    by_step = {step: Report(step=step) for step in tuning} | {report["step"]: report for report in reports}
    for step, chosen in tuning.items():
        by_step[step]["autotune"] = chosen
    return [by_step[step] for step in sorted(by_step)]


def _ms(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1000
