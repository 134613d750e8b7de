"""For Prometheus."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from gpujobs_service.http.routes import service_of

router = APIRouter(tags=["health"])


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> PlainTextResponse:
    """Jobs by op, device and outcome; their times; and each device's queue, memory, restarts and readings."""
    service = service_of(request)
    await service.manager.refresh(service.manager.devices)
    return PlainTextResponse(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")
