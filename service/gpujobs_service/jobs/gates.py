"""Where async jobs wait. Only two of an owner's are in a lane at a time; the rest are on disk, and hold no memory."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

from gpujobs.core.errors import DeviceUnavailable
from gpujobs_service.jobs.placement import Placement
from gpujobs_workers.devices.device import Device
from gpujobs_workers.devices.manager import DeviceManager

_IN_A_LANE = 2


class Gates:
    def __init__(self, manager: DeviceManager[Device]) -> None:
        self.manager = manager
        self.by_lane: defaultdict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_IN_A_LANE))


class Seat:
    """One job's place at a gate. From the moment it has one, the job counts as waiting for its device."""

    def __init__(self, gates: Gates, owner: str, device_id: str, is_users: bool, choice: Placement | None) -> None:
        self.choice = choice
        """Once it is known what the job needs, it can change to a better gate whenever a node comes or goes."""
        self._gates = gates
        self._owner = owner
        self._device_id = device_id
        self._is_users = is_users
        self._entry: tuple[asyncio.Semaphore, asyncio.Task[Any]] | None = None
        self._counted = contextlib.ExitStack()
        self.count()

    def count(self) -> None:
        self.uncount()
        for device in self._gates.manager.devices:
            if device.id == self._device_id:
                self._counted.enter_context(device.expecting(self._owner))

    def uncount(self) -> None:
        self._counted.close()

    async def take(self) -> None:
        """Wait to be let through. A job that no working device can run is refused, and so is in nobody's way."""
        while True:
            self.uncount()  # Or it would make its own device look busier than a twin.
            best = self._best()
            if self._entry is None or (best != self._device_id and not self._entry[1].done()):
                self.close()
                self._device_id, gate = best, self._gates.by_lane[self._owner, best, self._is_users]
                self._entry = gate, asyncio.create_task(gate.acquire())
            self.count()
            if self._entry[1].done():
                return
            await asyncio.wait([self._entry[1], self._gates.manager.changed], return_when=asyncio.FIRST_COMPLETED)

    def close(self) -> None:
        self.uncount()
        if self._entry:
            (gate, entering), self._entry = self._entry, None
            if not entering.cancel():
                gate.release()

    def _best(self) -> str:
        if self.choice is None:
            return self._device_id
        try:
            return self.choice.working().id
        except DeviceUnavailable:
            self.close()
            raise
