"""What the routes share."""

import asyncio

from gpujobs._limits import GiB
from gpujobs._selector import Selector, parse_selector
from gpujobs_service.catalog import Catalog
from gpujobs_service.checker import Checker
from gpujobs_service.keys import load_keys
from gpujobs_service.metrics import Metrics
from gpujobs_service.models import Models
from gpujobs_service.programs import Programs
from gpujobs_service.quota import Quota
from gpujobs_service.settings import Settings
from gpujobs_service.store import Store
from gpujobs_service.tickets import Tickets
from gpujobs_workers.admission import Admission
from gpujobs_workers.arrays.residency import Residency
from gpujobs_workers.buffers import BufferPool
from gpujobs_workers.builds import Builds
from gpujobs_workers.policy import Policy
from gpujobs_workers.spawn import Site
from gpujobs_workers.supervisor import Supervisor

_DEFAULT_QUOTA_BYTES = 256 * GiB


class Service:
    """Creating it begins the search for devices, so the event loop must be running."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.stopping: asyncio.Future[None] = asyncio.Future()
        self.keys = load_keys(settings)
        self.quota = Quota(settings.key_storage_bytes or (_DEFAULT_QUOTA_BYTES if self.keys else None))
        self.default_selector = parse_selector(settings.default_device)
        admission = Admission(settings.request_memory_bytes, settings.request_wait_s)
        self.pool = BufferPool(settings.buffer_pool_bytes, admission)
        policy = Policy(
            site=Site(store.scratch, settings.driver_paths),
            max_queued=settings.max_queued_jobs,
            start_timeout_s=settings.start_timeout_s,
            idle_s=settings.worker_idle_s,
            build_memory_bytes=settings.build_memory_bytes,
            model_cache_bytes=settings.model_cache_bytes,
            health_interval_s=settings.health_interval_s,
        )
        self.supervisor = Supervisor(policy, Builds(store.builds, settings.build_cache_bytes))
        self.checker = Checker(settings, self.supervisor)
        self.residency = Residency(
            self.pool, store.arrays.folder, settings.device_memory_bytes, settings.host_memory_bytes
        )
        self.catalog = Catalog(settings, store.arrays, self.residency, self.quota)
        self.programs = Programs(store.programs, settings.max_programs, self.quota)
        self.models = Models(store.models, settings.max_models, self.quota)
        self.metrics = Metrics(self.supervisor, admission)
        self.tickets = Tickets(self.metrics.note)
        self._expiry = asyncio.create_task(self.catalog.expire())
        self._discovery = asyncio.create_task(
            self.supervisor.start(
                parse_selector(settings.devices), lambda spec: store.device_number(spec.backend, spec.identity)
            )
        )

    @property
    def is_discovering(self) -> bool:
        return not self._discovery.done()

    def selector(self, text: str | None) -> Selector:
        return self.default_selector if text is None else parse_selector(text, "device")

    async def discovered(self) -> Supervisor:
        if self.is_discovering:
            await asyncio.wait([self._discovery])
        return self.supervisor

    async def close(self) -> None:
        self._discovery.cancel()
        self._expiry.cancel()
        await self.supervisor.close()
