"""Cards' own readings. They come from a worker, since NVML is a driver too, and can hang with its card."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any

from gpujobs.core.errors import Error
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import ReadTelemetry, TelemetryReadings
from gpujobs_workers.process.transport import ProcessTransport
from gpujobs_workers.scheduling.call import Call, CallContext
from gpujobs_workers.scheduling.lane import Lane
from gpujobs_workers.scheduling.policy import Policy

_FRESH_S, _PATIENCE_S, _LONGEST_S = 1.0, 0.15, 10.0


class Telemetry:
    def __init__(self, policy: Policy) -> None:
        self.transport = ProcessTransport("monitor", policy)
        self._lane = Lane("the monitor", policy.max_queued, self.transport)
        self._readings: dict[str, dict[str, Any]] = {}
        self._uuids: list[str] = []
        self._reading: asyncio.Task[None] | None = None
        self._asked_at = -_FRESH_S

    def follow(self, devices: Iterable[DeviceSpec]) -> None:
        self._uuids = sorted({each.uuid for each in devices if each.uuid and each.is_nvidia})

    def of(self, device: DeviceSpec) -> dict[str, Any]:
        return self._readings.get(device.uuid or "", {})

    async def refresh(self) -> None:
        """Waits for a moment at most."""
        if self._uuids and not self._reading and time.monotonic() > self._asked_at + _FRESH_S:
            self._asked_at, self._reading = time.monotonic(), asyncio.create_task(self._read())
        if self._reading:
            await asyncio.wait([self._reading], timeout=_PATIENCE_S)

    async def _read(self) -> None:
        readings = {}  # None are better than old ones.
        with contextlib.suppress(Error):
            call = Call(ReadTelemetry(self._uuids), CallContext(_LONGEST_S))
            readings = (await self._lane.call(call, TelemetryReadings))[0].cards
        self._readings, self._reading = readings, None
