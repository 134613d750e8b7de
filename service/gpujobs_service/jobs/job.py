"""What is known of jobs in memory: all that are unfinished, and the latest of those that were simply waited for."""

import asyncio
import contextlib
import copy
import dataclasses
import logging
import random
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence

from gpujobs.core.errors import Cancelled, Error, RunFailed
from gpujobs.core.graph import TensorType
from gpujobs.core.records import BatchReport, JobRecord, Kept, Output, Report, Status, Timing, Timings, problem
from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.scheduling.policy import Budget

log = logging.getLogger("gpujobs")

_REMEMBERED = 1000
_TIME_DIGITS = 14


class Ticket:
    """A job's progress and outcome, without its data. Ids begin with the time, so they sort by age."""

    op = "none"
    label: str | None = None
    device: str | None = None
    is_running = is_spooled = is_over = is_cancelled = is_overdue = False
    outputs: tuple[Sequence[str], Sequence[TensorType]] = (), ()
    kept: Sequence[Kept] = ()
    ran: RunResult | None = None
    batch: BatchReport | None = None
    error: Error | None = None
    total_s: float | None = None
    on_start: Callable[[], object] | None = None
    _over: asyncio.Event | None = None
    _task: asyncio.Task[object] | None = None

    def __init__(self, owner: str, job_id: str | None = None) -> None:
        self.id = job_id or "%0*x%010x" % (_TIME_DIGITS, time.time_ns() // 1000, random.getrandbits(40))  # noqa: UP031
        self.owner = owner
        self.since = time.monotonic() - (max(time.time() - int(job_id[:_TIME_DIGITS], 16) / 1e6, 0) if job_id else 0)
        self.budget = Budget(0)

    @property
    def outcome(self) -> Status:
        return "succeeded" if self.error is None else "cancelled" if isinstance(self.error, Cancelled) else "failed"

    @property
    def status(self) -> Status:
        return self.outcome if self.is_over else "running" if self.is_running else "queued"

    def sibling_id(self, number: int) -> str:
        """For one of up to 4,096 jobs that ran as one, and have this ticket in common."""
        return f"{self.id[:-3]}{number:03x}"

    def under(self, job_id: str) -> "Ticket":
        if job_id == self.id:
            return self
        sibling = copy.copy(self)
        sibling.id = job_id
        return sibling

    def start(self) -> None:
        if not self.is_running and self.on_start:
            self.on_start()
        self.is_running = True

    def take_part(self, batch: "Ticket", waited_s: float) -> None:
        """The job ran as part of another, which it waited so long to join."""
        if not self.is_over:
            self.device = batch.device
            self.budget = dataclasses.replace(batch.budget, queued_s=batch.budget.queued_s + waited_s, on_work=None)

    def settle(self, error: Error | None) -> None:
        """Fix the outcome, which is not shown until the job is over."""
        self.total_s = time.monotonic() - self.since
        if error:
            # A copy, since a traceback would keep the job's buffers.
            self.error = type(error)(error.reason, field=error.field, step=error.step, phase=error.phase, log=error.log)
            self.outputs, self.kept, self.ran = ((), ()), [], self.ran or self.budget.ran

    def end(self) -> None:
        self.is_over = True
        self.on_start = self.budget.on_work = None
        if self._over:
            self._over.set()

    async def wait(self) -> None:
        if not self.is_over:
            self._over = self._over or asyncio.Event()
            await self._over.wait()

    def cancel(self) -> None:
        """A job that is already storing its results goes on to its end."""
        if self._task and not self.is_cancelled:
            self._task.cancel()
        self.is_cancelled = True

    @contextlib.contextmanager
    def cancellable(self) -> Iterator[None]:
        if self.is_cancelled:
            raise Cancelled("the job was cancelled")
        task = self._task = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if not self.is_cancelled or task is None or task.uncancel():
                raise
            raise Cancelled("the job was cancelled") from None
        finally:
            self._task = None

    def record(self, job_id: str | None = None, *, is_final: bool = False) -> JobRecord:
        is_final, budget = is_final or self.is_over, self.budget
        total_s = self.total_s or time.monotonic() - self.since
        outputs = zip(*self.outputs, strict=True) if is_final else ()
        return JobRecord(
            id=job_id or self.id,
            status=self.outcome if is_final else self.status,
            device=self.device,
            label=self.label,
            outputs=[Output(name=name, dtype=each.dtype, shape=list(each.shape)) for name, each in outputs],
            kept=list(self.kept) if is_final else [],
            reports=_reports(self.ran, self.batch) if is_final else [],
            timing=Timing(
                queue_ms=_ms(budget.queued_s if is_final or self.is_running else total_s),
                build_ms=_ms(budget.build_s),
                run_ms=_ms(budget.worked_s - budget.build_s),
                total_ms=_ms(total_s),
            ),
            error=problem(self.error, self.id) if is_final and self.error else None,
        )


class Tickets:
    def __init__(self, on_end: Callable[[Ticket, Sequence[str]], None]) -> None:
        self._on_end = on_end
        self._unfinished: defaultdict[str, dict[str, Ticket]] = defaultdict(dict)
        self._finished: defaultdict[str, OrderedDict[str, Ticket]] = defaultdict(OrderedDict)

    def find(self, owner: str, job_id: str) -> Ticket | None:
        found = self._unfinished[owner].get(job_id) or self._finished[owner].get(job_id)
        return found and found.under(job_id)

    def of(self, owner: str) -> list[Ticket]:
        return [
            *self._unfinished[owner].values(),
            *(each.under(job_id) for job_id, each in self._finished[owner].items()),
        ]

    def open(self, ticket: Ticket) -> None:
        self._unfinished[ticket.owner][ticket.id] = ticket

    def close(self, ticket: Ticket) -> None:
        self._unfinished[ticket.owner].pop(ticket.id, None)
        ticket.end()
        self.remember(ticket, [ticket.id])

    def remember(self, ticket: Ticket, ids: Sequence[str]) -> None:
        self._on_end(ticket, ids)
        if not ticket.is_spooled:
            finished = self._finished[ticket.owner]
            for job_id in ids:
                finished[job_id] = ticket
            while len(finished) > _REMEMBERED:
                finished.popitem(last=False)

    def forget(self, ticket: Ticket) -> None:
        self._finished[ticket.owner].pop(ticket.id, None)


def as_error(exception: Exception) -> Error:
    """Even a fault of the service's own has to end its job."""
    if isinstance(exception, Error):
        return exception
    log.error("a job met an unexpected error", exc_info=exception)
    return RunFailed(f"the service met an unexpected {type(exception).__name__}, which its log describes")


def _reports(ran: RunResult | None, batch: BatchReport | None) -> list[Report]:
    if ran is None:
        return [Report(step=0, batch=batch)] if batch else []
    reports = {each.step: Report(step=each.step, stdout=each.text) for each in ran.printed}
    for each in ran.timed:
        reports.setdefault(each.step, Report(step=each.step))["benchmark"] = Timings(
            median_ms=each.median_ms, min_ms=each.min_ms, max_ms=each.max_ms, count=each.count, alone=each.alone
        )
    return [reports[step] for step in sorted(reports)]


def _ms(seconds: float) -> float:
    return round(seconds * 1000.0, 3)
