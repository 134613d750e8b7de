"""Whether the service can work, found out by working."""

from fastapi import APIRouter, Request

from gpujobs.core.errors import DeviceUnavailable
from gpujobs.core.records import Health
from gpujobs_service.http.keys import is_stranger
from gpujobs_service.http.route_docs import described
from gpujobs_service.http.routes import service_of
from gpujobs_service.http.routes.devices import DeviceId, find_device
from gpujobs_service.service import Service

router = APIRouter(tags=["health"])

_OK = Health(status="ok")


@router.get("/health", responses=described(status_503="No device can take a job."))
async def health(request: Request) -> Health:
    """200 when a job that names no device can run. It needs no key, and without one it gives no reason."""
    try:
        return await _check(service_of(request))
    except DeviceUnavailable:
        if is_stranger(request.scope):
            raise DeviceUnavailable("no job can run just now") from None
        raise


async def _check(service: Service) -> Health:
    if service.is_discovering:
        raise DeviceUnavailable("the service is still looking for devices")
    reasons = []
    for device in service.default_selector.select(service.manager.devices):
        if device.state == "starting":  # The job would wait for it.
            raise DeviceUnavailable(f"{device.id} is starting")
        try:
            await service.manager.probe(device, unless_at_work=True)
        except DeviceUnavailable as error:
            reasons.append(error.reason)
        else:
            return _OK
    raise DeviceUnavailable("; ".join(reasons) or f"no device matches the default selector, {service.default_selector}")


@router.get("/health/live")
async def live() -> Health:
    """200 while the front end answers."""
    return _OK


@router.get(
    "/devices/{id}/health",
    responses=described(status_404="There is no such device.", status_503="It did not, and why."),
)
async def device_health(request: Request, device_id: DeviceId) -> Health:
    """200 when the device got a sum of fresh random numbers right just now."""
    await service_of(request).manager.probe(await find_device(request, device_id))
    return _OK
