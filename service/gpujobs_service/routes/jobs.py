"""`POST /jobs`, as plain ASGI: the framework's layers would take longer than a small job does."""

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpujobs._errors import Error, UnsupportedMediaType, brief
from gpujobs._wire.answer import negotiate
from gpujobs._wire.request import Format, body_format
from gpujobs_service.bodies import Holdings, receive_body, send_chunks
from gpujobs_service.checker import Upload
from gpujobs_service.connection import Exchange
from gpujobs_service.job import Job
from gpujobs_service.problems import problem_response
from gpujobs_service.service import SOLE_OWNER, Service


class RunJob:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        holdings = Holdings(self._service.pool, SOLE_OWNER)
        job = Job(self._service, holdings, negotiate(headers.get(b"accept", b"").decode("latin-1")))
        exchange = Exchange.of(scope)
        try:
            upload = await self._receive(scope, headers, receive, holdings)
            with exchange.cancelled_by_hang_up():
                finished = await job.run(upload)
                chunks, media = await job.write_answer(finished)
            answer = {b"content-type": media, b"gpujobs-job": job.id, b"gpujobs-device": finished.record["device"]}
            await send_chunks(exchange, send, answer, chunks)
        except ClientDisconnect:
            exchange.abandon()
        except Error as error:
            await problem_response(error, job.id)(scope, receive, send)
        finally:
            holdings.release()

    async def _receive(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, holdings: Holdings) -> Upload:
        settings = self._service.settings
        if (encoding := headers.get(b"content-encoding", b"identity").decode("latin-1")).lower() != "identity":
            raise UnsupportedMediaType(f"the Content-Encoding is {brief(encoding)}; send the body uncompressed")
        content_type = headers.get(b"content-type", b"").decode("latin-1")
        query = str(scope["query_string"], "utf-8", "replace")
        stated = body_format(content_type)

        def check_size(size: int) -> None:
            # A .npy body needs its op in the query, so a body of no stated type without one is JSON.
            if stated is Format.JSON or (stated is Format.UNSTATED and not query):
                settings.check("max_json_bytes", size, "bytes of JSON", advice="send large tensors as .npy")
            settings.check("max_body_bytes", size, "bytes in the body")

        length = int(headers.get(b"content-length", 0))
        body = await receive_body(scope, receive, length, holdings, check_size, settings.body_timeout_s)
        return Upload(content_type, query, body)
