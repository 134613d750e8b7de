"""Stored ONNX models."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from gpujobs.core.errors import BuildFailed, InvalidJob, TooLarge, UnsupportedMediaType
from gpujobs.core.models import LARGEST_MODEL_BYTES, Batching, Interface
from gpujobs.core.records import ModelList, ModelRecord
from gpujobs.core.wire.answer import Media
from gpujobs_service.http.body import receive_body
from gpujobs_service.http.exchange import Exchange
from gpujobs_service.http.route_docs import BAD_BODY, BINARY, described
from gpujobs_service.http.routes import Held, Owned, Owner, check_id, refuse_unknown, service_of
from gpujobs_service.jobs.placement import Needs, Placement
from gpujobs_service.registry.models import describe
from gpujobs_workers.memory.buffers import Window, view_of
from gpujobs_workers.scheduling.call import CallContext

router = APIRouter(tags=["models"])


_ABSENT = described(status_404="There is no such model.")


@router.get("/models")
async def list_models(request: Request, owner: Owner) -> ModelList:
    return ModelList(models=[describe(*each) for each in service_of(request).models.of(owner).items()])


@router.put(
    "/models/{id}",
    status_code=201,
    responses={
        200: {"model": ModelRecord, "description": "It replaced a model."},
        **BAD_BODY,
        **described(
            status_422="It does not load, or has no device; or the id or a parameter is not valid.",
            status_503="No device that runs models is working.",
            status_507="The disk or the key's quota is full, or there are too many.",
        ),
    },
    openapi_extra={"requestBody": {"required": True, "content": {Media.RAW: BINARY}}},
)
async def put_model(
    request: Request,
    response: Response,
    key: Owned,
    resources: Held,
    max_batch: Annotated[int | None, Query(ge=1, le=65_536, description="Join jobs, up to so many rows.")] = None,
    max_wait_ms: Annotated[
        float | None, Query(ge=0, le=10_000, description="For others to join. By default 0.")
    ] = None,
    device: Annotated[str | None, Query(description="A selector: where to load it now.")] = None,
    timeout_s: Annotated[float | None, Query(gt=0, le=1e9, description="Limit on loading. By default 60.")] = None,
) -> ModelRecord:
    """Store an .onnx file, once ONNX Runtime has loaded it."""
    service = service_of(request)
    check_id(key[1])
    refuse_unknown(request, {"max_batch", "max_wait_ms", "device", "timeout_s"})
    if max_wait_ms is not None and max_batch is None:
        raise InvalidJob("this only applies to batching, which max_batch turns on", field="max_wait_ms")
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise UnsupportedMediaType("a model is the whole body, not a form; with curl, use -T FILE")
    context = CallContext(service.settings.timeout(timeout_s), owner=key[0])
    placement = Placement(await service.discovered(), service.selector(device), Needs(ops={"onnx"}))
    placement.best()  # Refuses before the upload if no device could load it.

    is_batched = (max_batch or 1) > 1

    async def load(model: Window) -> Interface:
        with Exchange.of(request.scope).cancelled_by_hang_up():
            return await placement.first_to_take(
                lambda device: device.load_model(model, context, is_batched=is_batched)
            )

    body = await receive_body(request.scope, request.receive, service.settings, resources, _check_size)
    if not len(body):
        raise BuildFailed("the body is empty; send an .onnx file, as curl -T FILE does", phase="build")
    batching = Batching(max_batch, max_wait_ms or 0) if max_batch else None
    model, is_replacing = await service.models.put(key, view_of(body), batching, load)
    if is_replacing:
        response.status_code = 200
    return describe(key[1], model)


@router.get("/models/{id}", responses=_ABSENT)
async def get_model(request: Request, key: Owned) -> ModelRecord:
    return describe(key[1], service_of(request).models.find(key))


@router.delete("/models/{id}", status_code=204, responses=_ABSENT)
async def delete_model(request: Request, key: Owned) -> None:
    """Jobs that were accepted before keep it."""
    await service_of(request).models.delete(key)


def _check_size(nbytes: int) -> None:
    if nbytes > LARGEST_MODEL_BYTES:
        raise TooLarge(f"{nbytes:,} bytes, but an .onnx file holds {LARGEST_MODEL_BYTES:,} at most")
