"""`POST /jobs`, as plain ASGI: the framework's layers would take longer than a small job does."""

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpujobs._errors import Error
from gpujobs._wire.answer import FOR_JOBS, negotiate
from gpujobs_service.bodies import receive_upload, send_chunks
from gpujobs_service.connection import Exchange
from gpujobs_service.job import Job
from gpujobs_service.keys import owner_of
from gpujobs_service.problems import problem_response
from gpujobs_service.service import Service
from gpujobs_workers.buffers import Holdings


class RunJob:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, exchange = self._service, Exchange.of(scope)
        with Holdings(service.pool, owner_of(scope)) as holdings:
            job = Job(
                service, holdings, negotiate(dict(scope["headers"]).get(b"accept", b"").decode("latin-1"), FOR_JOBS)
            )
            try:
                # A .npy body needs its op in the query, so a body of no stated type without one is JSON.
                upload = await receive_upload(
                    scope, receive, service.settings, holdings, is_json=not scope["query_string"]
                )
                with exchange.cancelled_by_hang_up():
                    finished = await job.run(upload)
                chunks, media = await job.conclude(finished)
                headers = {b"content-type": media, b"gpujobs-job": job.id, b"gpujobs-device": finished.device.id}
                await send_chunks(exchange, send, headers, chunks)
            except ClientDisconnect:
                exchange.abandon()
            except Error as error:
                await problem_response(error, job.id)(scope, receive, send)
