"""What the routes share."""

import asyncio
from collections.abc import Sequence

from gpujobs._graph import Type, pack
from gpujobs._records import Encoding, JobRecord, Output
from gpujobs._selector import Selector, parse_selector
from gpujobs._wire.answer import Chunk, list_values, write_json
from gpujobs_service.catalog import Catalog
from gpujobs_service.checker import Checker
from gpujobs_service.keys import load_keys
from gpujobs_service.programs import Programs
from gpujobs_service.settings import Settings
from gpujobs_service.store import Store
from gpujobs_workers.arrays.residency import Residency
from gpujobs_workers.buffers import Block, BufferPool, Holdings, view_of
from gpujobs_workers.builds import Builds
from gpujobs_workers.messages import INLINE_BYTES, Render, Rendered
from gpujobs_workers.policy import Policy
from gpujobs_workers.spawn import Site
from gpujobs_workers.supervisor import Supervisor

_LIST_VALUES_ON_LOOP = 8192


class Service:
    """Creating it begins the search for devices, so the event loop must be running."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.keys = load_keys(settings)
        self.default_selector = parse_selector(settings.default_device)
        self.pool = BufferPool(settings.buffer_pool_bytes)
        site = Site(store.scratch, settings.driver_paths)
        self.supervisor = Supervisor(
            Policy(
                site,
                settings.max_queued_jobs,
                settings.start_timeout_s,
                settings.worker_idle_s,
                settings.build_memory_bytes,
            ),
            Builds(store.builds, settings.build_cache_bytes),
        )
        self.checker = Checker(settings, self.supervisor)
        self.residency = Residency(self.pool, store.arrays, settings.device_memory_bytes, settings.host_memory_bytes)
        self.catalog = Catalog(settings, store, self.residency)
        self.programs = Programs(store, settings.max_programs)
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

    async def render(
        self, record: JobRecord | Output, types: Sequence[Type], encoding: Encoding, block: Block, holdings: Holdings
    ) -> Chunk:
        """A record as JSON, with the values in `block`."""
        if pack(types)[1] <= INLINE_BYTES and list_values(types) <= _LIST_VALUES_ON_LOOP:
            return write_json(record, encoding, view_of(block))
        _, text = await self.supervisor.convert(Render(record, encoding), block, Rendered)
        return view_of(holdings.adopt(text))

    async def close(self) -> None:
        self._discovery.cancel()
        self._expiry.cancel()
        await self.supervisor.close()
