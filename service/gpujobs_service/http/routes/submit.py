"""`POST /jobs`, as plain ASGI: the framework's layers would take longer than a small job does."""

import re

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from gpujobs.core.errors import Cancelled, Error, NotFound
from gpujobs.core.wire.answer import FOR_JOBS, Media, negotiate
from gpujobs_service.http.body import RequestBody, receive_upload, send_chunks
from gpujobs_service.http.errors import ProblemResponse, problem_response
from gpujobs_service.http.keys import owner_of
from gpujobs_service.http.protocol import Exchange
from gpujobs_service.http.responses import write_job
from gpujobs_service.http.routes.jobs import find_record, results_response
from gpujobs_service.jobs.attend import Attendant
from gpujobs_service.jobs.durable import DurableQueue
from gpujobs_service.jobs.idempotency import Deduplicator
from gpujobs_service.jobs.job import Ticket
from gpujobs_service.jobs.runner import Job
from gpujobs_service.jobs.shortcuts import Shortcuts
from gpujobs_service.service import Service
from gpujobs_workers.memory.buffers import ResourceScope

_RESPOND_ASYNC = re.compile(rb"(?:^|,)\s*respond-async\s*(?:[,;]|$)", re.IGNORECASE)


class SubmitJob:
    def __init__(
        self, service: Service, durable_queue: DurableQueue, attendant: Attendant, shortcuts: Shortcuts
    ) -> None:
        self._shortcuts = shortcuts
        self._attendant = attendant
        self._service = service
        self._durable_queue = durable_queue
        self._deduplicator = Deduplicator(durable_queue, service.store.jobs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange, headers = self._service, Exchange.of(scope), dict(scope["headers"])
        ticket, media = Ticket(owner_of(scope)), negotiate(headers.get(b"accept", b"").decode("latin-1"), FOR_JOBS)
        is_async = b"prefer" in headers and any(_RESPOND_ASYNC.search(v) for n, v in scope["headers"] if n == b"prefer")
        job_id = ticket.id  # A repeat takes that of the first.
        with ResourceScope(service.pool, ticket.owner) as resources:
            try:
                # A .npy body needs its op in the query, so a body of no stated type without one is JSON.
                upload = await receive_upload(
                    scope, receive, service.settings, resources, is_json=not scope["query_string"]
                )
                if (key := headers.get(b"idempotency-key")) is None and not is_async:
                    await self._run(ticket, upload, resources, media, exchange, send)
                    return
                job_id = await self._store(ticket, upload, resources, None if is_async else media, key)
                response = await (
                    self._acknowledge(ticket.owner, job_id)
                    if is_async
                    else self._wait(job_id, resources, media, exchange)
                )
            except ClientDisconnect:
                exchange.abandon()
                return
            except Error as error:
                response = problem_response(error, job_id)
            await response(scope, receive, send)

    async def _run(
        self,
        ticket: Ticket,
        upload: RequestBody,
        resources: ResourceScope,
        media: Media,
        exchange: Exchange,
        send: Send,
    ) -> None:
        service = self._service
        ticket.is_overdue = exchange.is_overdue
        finished = await self._attendant.run(job := Job(service, ticket, upload, resources), media, exchange)
        if exchange.head:
            self._shortcuts.learn(exchange.head, upload, job, finished, media)
        outline, plan, _, outputs = finished
        chunks, content_type = await write_job(
            service.converters, ticket.record, plan.output_types, outputs, media, outline.encoding, resources
        )
        headers = {b"content-type": content_type, b"gpujobs-job": ticket.id, b"gpujobs-device": ticket.device or ""}
        await send_chunks(exchange, send, headers, chunks)

    async def _store(
        self, ticket: Ticket, upload: RequestBody, resources: ResourceScope, media: Media | None, key: bytes | None
    ) -> str:
        try:
            if key is not None:
                return await self._deduplicator.submit(ticket, upload, resources, media, key.decode("latin-1"))
            await self._durable_queue.submit(ticket, upload, resources, media, None)
        except Error as error:
            ticket.settle(error)
            self._service.tickets.close(ticket)
            raise
        finally:
            resources.release()
        return ticket.id

    async def _acknowledge(self, owner: str, job_id: str) -> Response:
        record, _ = await find_record(self._service, (owner, job_id))
        headers = {"Location": f"/jobs/{job_id}", "Preference-Applied": "respond-async", "Gpujobs-Job": job_id}
        return JSONResponse(record, 202, headers)

    async def _wait(self, job_id: str, resources: ResourceScope, media: Media, exchange: Exchange) -> Response:
        await self._durable_queue.wait_as_caller(job_id, exchange.cancelled_by_hang_up())
        try:
            record, encoding = await find_record(self._service, (resources.owner, job_id))
            if record["error"]:
                return ProblemResponse(record["error"])
            return await results_response(self._service, record, media, encoding or "list", resources)
        except NotFound:
            raise Cancelled("the job was deleted") from None
