"""Where async jobs wait. Only two of an owner's are in a lane at a time; the rest are on disk, and hold no memory."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gpujobs._errors import Error
from gpujobs_workers.device import Device
from gpujobs_workers.fleet import Fleet

_IN_A_LANE = 2


class Gates:
    def __init__(self, fleet: Fleet[Device]) -> None:
        self._fleet = fleet
        self._gates: defaultdict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_IN_A_LANE))

    async def enter(
        self, owner: str, device_id: str, is_users: bool, choose: Callable[[], list[Device]] | None
    ) -> asyncio.Semaphore:
        """The caller releases the result. Whenever a node comes or goes, the job may `choose` another gate."""
        gate = self._gates[owner, device_id, is_users]
        entering = asyncio.create_task(gate.acquire())
        try:
            while True:
                either: list[asyncio.Future[Any]] = [entering, self._fleet.changed]
                with self._expecting(owner, device_id):
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if entering.done():
                    return gate
                with contextlib.suppress(Error):
                    if choose and (best := choose()[0].id) != device_id:
                        entering.cancel()
                        device_id, gate = best, self._gates[owner, best, is_users]
                        entering = asyncio.create_task(gate.acquire())
        except asyncio.CancelledError:
            if not entering.cancel():
                gate.release()
            raise

    def _expecting(self, owner: str, device_id: str) -> contextlib.AbstractContextManager[None]:
        found = (device.expecting(owner) for device in self._fleet.devices if device.id == device_id)
        return next(found, contextlib.nullcontext())
