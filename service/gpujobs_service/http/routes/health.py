"""Whether the service can work, found out by working."""

from collections.abc import Sequence

from fastapi import APIRouter, Request

from gpujobs.core.errors import DeviceUnavailable
from gpujobs.core.records import Health
from gpujobs_service.http.keys import is_stranger
from gpujobs_service.http.route_docs import described
from gpujobs_service.http.routes import service_of
from gpujobs_service.http.routes.devices import DeviceId, find_device
from gpujobs_service.service import Service
from gpujobs_workers.devices.device import Device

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
    devices = service.default_selector.select(service.manager.devices)
    await _check_ops(service, devices)
    await _check_users_code(service, devices)
    return _OK


async def _check_ops(service: Service, devices: Sequence[Device]) -> None:
    reasons = []
    for device in devices:
        if device.state == "starting":  # The job would wait for it.
            raise DeviceUnavailable(f"{device.id} is starting")
        try:
            await service.manager.probe(device, unless_at_work=True)
        except DeviceUnavailable as error:
            reasons.append(error.reason)
        else:
            return
    raise DeviceUnavailable("; ".join(reasons) or f"no device matches the default selector, {service.default_selector}")


async def _check_users_code(service: Service, devices: Sequence[Device]) -> None:
    """One of the devices that offer kernels has to pass, or if there are none, one of those that offer models."""
    with_kernels = [device for device in devices if device.spec.languages]
    reasons = []
    for device in with_kernels or [device for device in devices if device.spec.runs_users_code]:
        try:
            await service.manager.probe_confined(device)
        except DeviceUnavailable as error:
            reasons.append(error.reason)
        else:
            return
    if reasons:
        raise DeviceUnavailable("; ".join(reasons))


@router.get("/health/live")
async def live() -> Health:
    """200 while the front end answers."""
    return _OK


@router.get(
    "/devices/{id}/health",
    responses=described(status_404="There is no such device.", status_503="It did not, and why."),
)
async def device_health(request: Request, device_id: DeviceId) -> Health:
    """200 when the device got a sum of fresh random numbers right just now, and users' code can run on it."""
    manager = service_of(request).manager
    device = await find_device(request, device_id)
    await manager.probe(device)
    if device.spec.runs_users_code:
        await manager.probe_confined(device)
    return _OK
