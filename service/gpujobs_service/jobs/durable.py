"""Jobs that outlive their requests: async ones, and those with an `Idempotency-Key`.

They are on disk before they are acknowledged, and run from there, the same way before a crash as after one.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from gpujobs.core.errors import (
    Conflict,
    DeviceBusy,
    DeviceUnavailable,
    Error,
    QueueFull,
    QueueTimeout,
    RunFailed,
    ShuttingDown,
    StorageFull,
    WorkerLost,
)
from gpujobs.core.graph import pack
from gpujobs.core.wire.answer import Media
from gpujobs_service.db.database import Work
from gpujobs_service.db.jobs import Idempotency, Request, Unfinished
from gpujobs_service.http.body import RequestBody
from gpujobs_service.jobs.gates import Gates, Seat
from gpujobs_service.jobs.job import Ticket, as_error
from gpujobs_service.jobs.placement import Placement
from gpujobs_service.jobs.runner import Job
from gpujobs_service.registry.arrays import Snapshot
from gpujobs_service.registry.models import StoredModel
from gpujobs_service.service import Service
from gpujobs_workers.arrays.host import OnDisk
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.memory.buffers import ResourceScope, part_of

log = logging.getLogger("gpujobs")

_MOST_STARTS = 5
_ROW_BYTES = 1024
_RETRY_S = 1.0


@dataclass
class Spooled:
    ticket: Ticket
    request: Request
    nbytes: int
    arrays: Snapshot
    models: Mapping[str, StoredModel]
    claims: ResourceScope
    starts: int = 0
    is_async: bool = True
    """If not, it is neither tried again nor run without a caller."""
    callers: int = 0

    @property
    def key(self) -> tuple[str, str]:
        return self.ticket.owner, self.ticket.id


class DurableQueue:
    def __init__(self, service: Service) -> None:
        self.unfinished: dict[str, Spooled] = {}
        self._drained = asyncio.Event()
        self._service = service
        self._table = service.store.jobs
        self._gates = Gates(service.manager)
        self._tasks: set[asyncio.Task[None]] = set()
        service.quota.used.update(self._table.bytes_by_owner())
        for each in self._table.unfinished():
            self._resume(each)
        self._expiry = asyncio.create_task(self._expire())

    async def submit(
        self,
        ticket: Ticket,
        upload: RequestBody,
        resources: ResourceScope,
        media: Media | None,
        once: Idempotency | None,
    ) -> None:
        """`media` is what a caller is waiting for. When this returns, the job is on disk."""
        service, owner = self._service, ticket.owner
        with contextlib.ExitStack() as undo:
            claims = undo.enter_context(ResourceScope(service.pool, owner))
            job = Job(service, ticket, upload, resources)
            spec, plan, _, [device, *_] = await job.accept(claims)
            if plan:
                job.check_results(spec, plan, media or Media.MULTIPART)
                service.quota.check(owner, pack(plan.output_types)[1])
            arrays = {array_id: value for array_id, value in (job.arrays or {}).items() if value}
            for array_id in (job.arrays or {}).keys() - arrays.keys():
                raise Conflict(f"an unfinished job will keep {array_id!r}; wait for it, then send this job again")
            device.check_queue(owner)
            request = Request(
                content_type=upload.content_type,
                query=upload.query,
                arrays={array_id: tensor for array_id, (_, tensor) in arrays.items()},
                kept_ids=spec.kept_ids,
                device=device.id,
                is_users=bool(spec.kernels or spec.models),
                label=spec.label,
                encoding=spec.encoding,
                queue_timeout_s=spec.queue_timeout_s,
                models={model_id: each.model for model_id, each in job.models.items()},
            )
            nbytes = len(upload.body) + _ROW_BYTES
            with device.expecting(owner), service.quota.reserving(owner, nbytes):
                files = [await service.residency.persist(storage) for storage, _ in arrays.values()]
                files += [each.file.path for each in job.models.values()]
                await self._table.add((owner, ticket.id), request, upload.body, files, once, nbytes)
            undo.pop_all()
        service.quota.used[owner] += nbytes
        spooled = Spooled(ticket, request, nbytes, dict(arrays), job.models, claims, is_async=media is None)
        self._begin(spooled, job.choice)

    async def wait(self, ticket: Ticket, timeout_s: float | None = None) -> None:
        """Until the job is over, or is left for the next start of the service."""
        waits = [asyncio.create_task(each) for each in (ticket.wait(), self._drained.wait())]
        try:
            await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()

    async def wait_as_caller(self, job_id: str, hang_up: contextlib.AbstractContextManager[None]) -> None:
        """A job that is not async is cancelled when the last of its callers hangs up."""
        if (job := self.unfinished.get(job_id)) is None:
            return
        job.callers += 1
        try:
            with hang_up:
                await self.wait(job.ticket)
        finally:
            job.callers -= 1
            if not job.callers and not job.is_async:
                job.ticket.cancel()
        if not job.ticket.is_over:
            raise ShuttingDown("the service is stopping; the job goes on when it is back")

    async def delete(self, key: tuple[str, str]) -> bool:
        return self._give_back(await self._table.delete(key))

    async def drain(self) -> None:
        """Once the service is stopping: wait for those that are running. The others stay on disk for the next start."""
        self._expiry.cancel()
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._drained.set()

    def _resume(self, saved: Unfinished) -> None:
        (owner, job_id), request = saved.key, saved.request
        ticket, claims = Ticket(owner, job_id), ResourceScope(self._service.pool, owner)
        ticket.label = request.label
        arrays: Snapshot = {}
        for position, (array_id, tensor) in enumerate(request.arrays.items()):
            if (file := OnDisk(self._table.array_file(job_id, position), is_link=True)).holds(tensor):
                arrays[array_id] = claims.defer(self._service.residency.release, Storage(tensor, file)), tensor
        models = {}
        for position, (model_id, model) in enumerate(request.models.items()):
            if stored := self._service.models.resume(model_id, model, self._table.model_file(job_id, position), claims):
                models[model_id] = stored
        self._service.array_registry.renew_promise(request.kept_ids, claims)
        self._begin(Spooled(ticket, request, saved.nbytes, arrays, models, claims, saved.starts))

    def _begin(self, job: Spooled, choice: Placement | None = None) -> None:
        def count_start() -> None:
            job.starts += 1
            self._table.note_starts(job.key, job.starts)

        job.ticket.is_spooled, job.ticket.on_start = True, count_start
        self.unfinished[job.ticket.id] = job
        self._service.tickets.open(job.ticket)
        seat = Seat(self._gates, job.ticket.owner, job.request.device, job.request.is_users, choice)
        self._tasks.add(task := asyncio.create_task(self._see_through(job, seat)))
        task.add_done_callback(self._tasks.discard)

    async def _see_through(self, job: Spooled, seat: Seat) -> None:
        ticket = job.ticket
        try:
            with job.claims, contextlib.closing(seat):
                await self._run_with_retries(job, seat)
        except Exception as exception:
            if isinstance(exception, ShuttingDown) and job.is_async:
                await self._withdraw_start(job)
                return
            ticket.settle(as_error(exception))
            if not await self._record_failure(job):
                return
        await self._table.clean_up(ticket.id, job.request, has_failed=ticket.error is not None)
        del self.unfinished[ticket.id]
        self._service.tickets.close(ticket)

    async def _wait_for_turn(self, job: Spooled, seat: Seat) -> None:
        ticket = job.ticket
        with ticket.cancellable():
            await self._service.discovered()
            try:
                async with asyncio.timeout(job.request.queue_timeout_s):
                    await seat.take()
            except TimeoutError:
                ticket.budget.queued_s = time.monotonic() - ticket.since
                raise _waited_too_long(job.request) from None

    async def _run_with_retries(self, job: Spooled, seat: Seat) -> None:
        ticket, limit = job.ticket, job.request.queue_timeout_s
        while True:
            if job.starts >= _MOST_STARTS:
                raise WorkerLost(
                    f"the job was started {job.starts} times, and each time its worker or the service died"
                )
            try:
                if not self._service.stopping.done():
                    await self._wait_for_turn(job, seat)
                if self._service.stopping.done():
                    raise ShuttingDown("the service is stopping")
                return await self._attempt(job, seat)
            except (WorkerLost, DeviceUnavailable, DeviceBusy, QueueFull) as error:
                waited_s = time.monotonic() - ticket.since
                if not job.is_async or waited_s > self._service.settings.result_keep_s:
                    raise
                if limit is not None and waited_s > limit and not isinstance(error, WorkerLost):
                    raise _waited_too_long(job.request) from None
                if isinstance(error, WorkerLost) and ticket.is_running:
                    log.warning("a job lost its worker", extra={"fields": {"job": ticket.id, "starts": job.starts}})
                    ticket.is_running = False
                    continue
            seat.count()
            await self._withdraw_start(job)
            with ticket.cancellable():
                await asyncio.sleep(_RETRY_S)

    async def _attempt(self, job: Spooled, seat: Seat) -> None:
        service, ticket, request = self._service, job.ticket, job.request
        with ResourceScope(service.pool, ticket.owner) as resources:
            with ticket.cancellable():
                if (body := await self._table.payload(job.key, job.nbytes - _ROW_BYTES, resources)) is None:
                    raise RunFailed("the job's request is missing from the data directory")
                if len(job.models) < len(request.models):
                    raise RunFailed("the job's model is missing from the data directory")
                upload = RequestBody(request.content_type, request.query, body)
                attempt = Job(service, ticket, upload, resources, job.arrays, job.models)
                waited_s = 0 if job.starts else time.monotonic() - ticket.since
                try:
                    accepted = await attempt.accept()
                finally:
                    seat.choice = attempt.choice or seat.choice
                seat.uncount()  # Its lane counts it from here.
                finished = await attempt.run(accepted, Media.MULTIPART, waited_s)
            outputs = part_of(finished.outputs, 0, pack(finished.plan.output_types)[1])  # What it keeps comes after.
            nbytes = len(outputs) + _ROW_BYTES

            def recording() -> Work:
                ticket.settle(None)
                return self._table.ending(job.key, ticket.record(is_final=True), outputs, nbytes, is_released=False)

            with service.quota.reserving(ticket.owner, nbytes - job.nbytes):
                await self._table.save_outputs(job.key, outputs)
                await attempt.conclude(finished, recording)
                if not request.kept_ids:
                    await self._table.commit(recording())
            service.quota.used[ticket.owner] += nbytes - job.nbytes

    async def _record_failure(self, job: Spooled) -> bool:
        """This is tried until it works, or until the service stops."""
        ticket = job.ticket
        is_released = _is_worth_a_retry(ticket.error) or not (job.is_async or job.callers)
        work = self._table.ending(job.key, ticket.record(is_final=True), b"", _ROW_BYTES, is_released=is_released)
        while True:
            with contextlib.suppress(StorageFull):
                await self._table.commit(work, frees_space=True)
                self._service.quota.used[ticket.owner] += _ROW_BYTES - job.nbytes
                return True
            if self._service.stopping.done():
                return False
            await asyncio.sleep(_RETRY_S)

    async def _withdraw_start(self, job: Spooled) -> None:
        """The device refused it, or the service is stopping in good order. Neither counts against the job."""
        if job.ticket.is_running:
            job.starts, job.ticket.is_running = job.starts - 1, False
            await asyncio.wait([self._table.note_starts(job.key, job.starts)])

    async def _expire(self) -> None:
        keep_s = self._service.settings.result_keep_s
        while True:
            with contextlib.suppress(StorageFull):
                while self._give_back(await self._table.expire(time.time() - keep_s)):
                    pass
            await asyncio.sleep(min(keep_s / 10, 60))

    def _give_back(self, deleted: list[tuple[str, int]]) -> bool:
        for owner, nbytes in deleted:
            self._service.quota.used[owner] -= nbytes
        return bool(deleted)


def _is_worth_a_retry(error: Error | None) -> bool:
    return error is not None and error.status in (429, 503)


def _waited_too_long(request: Request) -> QueueTimeout:
    return QueueTimeout(
        f"waited {request.queue_timeout_s:g} s for {request.device}, which is the job's queue_timeout_s"
    )
