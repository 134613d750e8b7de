"""What the routes share."""

import asyncio

from gpujobs._selector import parse_selector
from gpujobs_service.checker import Checker
from gpujobs_service.settings import Settings
from gpujobs_service.store import Store
from gpujobs_workers.buffers import BufferPool
from gpujobs_workers.lane import Policy
from gpujobs_workers.process import Site
from gpujobs_workers.supervisor import Supervisor

SOLE_OWNER = "default"
"""Without keys, everything is this one's."""


class Service:
    """Creating it begins the search for devices, so the event loop must be running."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.default_selector = parse_selector(settings.default_device)
        self.pool = BufferPool(settings.buffer_pool_bytes)
        site = Site(store.scratch, settings.driver_paths)
        self.supervisor = Supervisor(
            Policy(site, settings.max_queued_jobs, settings.start_timeout_s, settings.worker_idle_s)
        )
        self.checker = Checker(settings, self.supervisor)
        self._discovery = asyncio.create_task(
            self.supervisor.start(
                parse_selector(settings.devices), lambda spec: store.device_number(spec.backend, spec.identity)
            )
        )

    @property
    def is_discovering(self) -> bool:
        return not self._discovery.done()

    async def discovered(self) -> Supervisor:
        if self.is_discovering:
            await asyncio.wait([self._discovery])
        return self.supervisor

    async def close(self) -> None:
        self._discovery.cancel()
        await self.supervisor.close()
