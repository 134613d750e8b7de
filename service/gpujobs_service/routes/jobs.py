"""`POST /jobs`: a bare Starlette route, since FastAPI's parameter handling would cost as much as a small job."""

from starlette.requests import Request
from starlette.responses import Response

from gpujobs._errors import Error
from gpujobs._wire.answer import negotiate
from gpujobs._wire.request import Format, body_format
from gpujobs_service.bodies import Answer, Holdings, receive_body
from gpujobs_service.connection import Exchange
from gpujobs_service.job import Job, Upload
from gpujobs_service.problems import problem_response
from gpujobs_service.routes import service_of
from gpujobs_service.service import SOLE_OWNER


async def run_job(request: Request) -> Response:
    service = service_of(request)
    holdings = Holdings(service.pool, SOLE_OWNER)
    job = Job(service, holdings, negotiate(request.headers.get("accept", "")))
    try:
        upload = await _receive(request, holdings)
        with Exchange.of(request.scope).cancelled_by_hang_up():
            finished = await job.run(upload)
            chunks, media = await job.write_answer(finished)
    except BaseException as error:
        holdings.release()
        if isinstance(error, Error):
            return problem_response(error, job.id)
        raise
    return Answer(chunks, media, {"Gpujobs-Job": job.id, "Gpujobs-Device": finished.record["device"]}, holdings)


async def _receive(request: Request, holdings: Holdings) -> Upload:
    settings = service_of(request).settings
    content_type = request.headers.get("content-type", "")
    query = str(request.scope["query_string"], "utf-8", "replace")
    stated = body_format(content_type)

    def check_size(size: int) -> None:
        # A .npy body needs its op in the query, so a body of no stated type without one is JSON.
        if stated is Format.JSON or (stated is Format.UNSTATED and not query):
            settings.check("max_json_bytes", size, "bytes of JSON", advice="send large tensors as .npy")
        settings.check("max_body_bytes", size, "bytes in the body")

    return Upload(content_type, query, await receive_body(request, holdings, check_size, settings.body_timeout_s))
