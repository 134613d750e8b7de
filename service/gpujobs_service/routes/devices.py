"""What there is to run on."""

import asyncio
import socket
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request

from gpujobs._errors import NotFound, brief
from gpujobs._records import DeviceList, DeviceRecord, Memory, WorkerRecord
from gpujobs._selector import parse_selector
from gpujobs_service.problems import described
from gpujobs_service.routes import service_of
from gpujobs_workers.device import Device
from gpujobs_workers.supervisor import Supervisor

router = APIRouter(tags=["devices"])

DeviceId = Annotated[str, Path(alias="id", openapi_examples={"numpy:0": {"value": "numpy:0"}})]


@router.get("/devices", responses=described(status_422="The selector is not valid."))
async def list_devices(
    request: Request, selector: Annotated[str, Query(description="Such as `gpu`, `cuda:1` or `opencl:cpu`.")] = "auto"
) -> DeviceList:
    """The devices in order of preference, and the backends that have none, with the reason."""
    wanted = parse_selector(selector, "selector")
    supervisor = await service_of(request).discovered()
    devices = await asyncio.gather(*(_describe(each, supervisor) for each in wanted.select(supervisor.devices)))
    return DeviceList(devices=devices, unavailable=supervisor.unavailable)


@router.get("/devices/{id}", responses=described(status_404="There is no such device."))
async def get_device(request: Request, device_id: DeviceId) -> DeviceRecord:
    return await _describe(await find_device(request, device_id), service_of(request).supervisor)


async def find_device(request: Request, device_id: str) -> Device:
    devices = {device.id: device for device in (await service_of(request).discovered()).devices}
    if (device := devices.get(device_id.lower())) is None:
        raise NotFound(f"there is no device {brief(device_id)}; the devices are {', '.join(devices) or 'none'}")
    return device


async def _describe(device: Device, supervisor: Supervisor) -> DeviceRecord:
    await device.refresh()
    spec = device.spec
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
        protections=supervisor.protections if spec.languages else [],
        queued=device.queued,
        restarts=device.restarts,
        last_fault=device.last_fault,
        properties=spec.properties,
        telemetry={},
        workers=[WorkerRecord(pid=each.pid, role=role, protections=each.protections) for role, each in device.workers],
    )
