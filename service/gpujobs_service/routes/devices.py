"""What there is to run on."""

import socket
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request

from gpujobs._errors import NotFound, brief
from gpujobs._records import DeviceList, DeviceRecord, Memory, WorkerRecord
from gpujobs._selector import parse_selector
from gpujobs_service.keys import owner_of
from gpujobs_service.problems import described
from gpujobs_service.routes import service_of
from gpujobs_workers.device import Device

router = APIRouter(tags=["devices"])

DeviceId = Annotated[str, Path(alias="id", openapi_examples={"numpy:0": {"value": "numpy:0"}})]


@router.get("/devices", responses=described(status_422="The selector is not valid."))
async def list_devices(
    request: Request, selector: Annotated[str, Query(description="Such as `gpu`, `cuda:1` or `opencl:cpu`.")] = "auto"
) -> DeviceList:
    """The devices in order of preference, and the backends that have none, with the reason."""
    wanted = parse_selector(selector, "selector")
    supervisor = await service_of(request).discovered()
    await supervisor.refresh(devices := wanted.select(supervisor.devices))
    return DeviceList(devices=[_describe(each, request) for each in devices], unavailable=supervisor.unavailable)


@router.get("/devices/{id}", responses=described(status_404="There is no such device."))
async def get_device(request: Request, device_id: DeviceId) -> DeviceRecord:
    await service_of(request).supervisor.refresh([device := await find_device(request, device_id)])
    return _describe(device, request)


async def find_device(request: Request, device_id: str) -> Device:
    devices = {device.id: device for device in (await service_of(request).discovered()).devices}
    if (device := devices.get(device_id.lower())) is None:
        raise NotFound(f"there is no device {brief(device_id)}; the devices are {', '.join(devices) or 'none'}")
    return device


def _describe(device: Device, request: Request) -> DeviceRecord:
    spec, supervisor = device.spec, service_of(request).supervisor
    return DeviceRecord(
        id=device.id,
        backend=spec.backend,
        type=spec.type,
        name=spec.name,
        uuid=spec.uuid,
        node=socket.gethostname(),
        runtime_version=spec.runtime_version,
        state=device.builtin.state,
        memory=Memory(total_bytes=spec.total_bytes, free_bytes=device.free_bytes),
        ops=sorted(spec.ops),
        dtypes=sorted(spec.dtypes),
        languages=sorted(spec.languages),
        protections=supervisor.protections if spec.runs_users_code else [],
        queued=device.queued,
        restarts=device.restarts,
        last_fault=device.last_fault(owner_of(request.scope)),
        properties=spec.properties | ({"no_models": spec.no_models} if spec.no_models else {}),
        telemetry=supervisor.telemetry.of(spec),
        workers=[WorkerRecord(pid=each.pid, role=role, protections=each.protections) for role, each in device.workers],
    )
