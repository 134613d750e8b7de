"""A visit to another node's device: what the job needs goes there first, and what it keeps stays there."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from gpujobs._check.plan import Plan
from gpujobs._errors import ArrayNotFound, DeviceUnavailable, WorkerLost
from gpujobs._graph import Type, pack
from gpujobs_service.cluster import calls, carriage
from gpujobs_service.cluster.device import RemoteDevice
from gpujobs_service.cluster.residency import ClusterResidency, Replica
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.buffers import Block, Holdings, Window
from gpujobs_workers.framing import INLINE_BYTES
from gpujobs_workers.messages import Ran
from gpujobs_workers.policy import Budget
from gpujobs_workers.visit import Arrays, Code, Visit, check_fit, wait_for


class RemoteVisit(Visit):
    def __init__(
        self, residency: ClusterResidency, device: RemoteDevice, holdings: Holdings, budget: Budget, code: Code
    ) -> None:
        self._residency = residency
        self._device = device
        self._node = device.node
        self._holdings = holdings
        self._budget = budget
        self._code = code
        self._kept: list[tuple[Type, Replica]] = []

    async def run(self, plan: Plan, body: Block, literals: Block, arrays: Arrays) -> tuple[Ran, Block]:
        device, node, code = self._device, self._node, self._code
        check_fit(device, plan, arrays)
        with self._residency.filling(node), contextlib.ExitStack() as pins:
            read = [(await self._bring(storage, tensor, pins), tensor.nbytes) for storage, tensor in arrays]
            builds = [(ref, await self._share(binary)) for ref, binary in code.builds.items()]
            models = [await self._share(model) for model in code.models]
            self._kept = [(tensor, Replica(node, tensor.nbytes)) for tensor in plan.kept_types]
            job = calls.RunJob(device.id, plan, read, [each.id for _, each in self._kept], code.job, builds, models)
            lane = device.lane(self._holdings.owner if code.is_users else None)
            result, parcel = await lane.call(job, calls.JobRan, [body, literals], self._budget)
            node.whereabouts |= result.moved
        if (nbytes := pack(plan.output_types)[1]) > INLINE_BYTES:
            await self._holdings.account.admit(nbytes)
        with _after_the_start():
            return result.ran, await carriage.as_block(await node.unwrap(parcel), self._holdings)

    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        storages = []
        for tensor, replica in self._kept:
            storages.append(self._holdings.defer(self._residency.release, Storage(tensor)))
            with _after_the_start():
                self._residency.enter(storages[-1], replica)
        self._kept = []
        for storage in itertools.compress(storages, on_disk):
            try:
                await self._residency.persist(storage)
            except ArrayNotFound:
                raise WorkerLost(f"the node {self._node.name} was lost before it gave up the results") from None
        return storages

    def close(self) -> None:
        for _, replica in self._kept:
            replica.close()
        self._kept = []

    async def _bring(self, storage: Storage, tensor: Type, pins: contextlib.ExitStack) -> int:
        while not (replica := self._residency.replica(storage, self._node)) or replica.nbytes < tensor.nbytes:
            await wait_for(self._residency.replicate(storage, self._node), self._budget)
        return pins.enter_context(replica.pinned()).id

    async def _share(self, file: Window) -> int:
        return file.handle.id if self._node.has(file) else await wait_for(self._node.share(file), self._budget)


@contextlib.contextmanager
def _after_the_start() -> Iterator[None]:
    try:
        yield
    except DeviceUnavailable as error:
        raise WorkerLost(f"{error.reason}; try again") from None
