"""A visit to another node's device: what the job needs goes there first, and what it keeps stays there."""

import contextlib
import functools
import itertools
from collections.abc import Sequence

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import ArrayNotFound, DeviceUnavailable
from gpujobs.core.graph import TensorType, pack
from gpujobs_service.cluster import calls, transport
from gpujobs_service.cluster.device import RemoteDevice, lost_after_its_start
from gpujobs_service.cluster.residency import ClusterResidency, Replica
from gpujobs_service.cluster.transport import Payload
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.ipc.messages import RunResult
from gpujobs_workers.memory.buffers import Block, ResourceScope, Window
from gpujobs_workers.scheduling.execution import Arrays, Code, Execution, check_fit, wait_for
from gpujobs_workers.scheduling.policy import Budget


class RemoteExecution(Execution):
    def __init__(
        self, residency: ClusterResidency, device: RemoteDevice, resources: ResourceScope, budget: Budget, code: Code
    ) -> None:
        super().__init__(resources, budget, code)
        self._residency = residency
        self._device = device
        self._node = device.node
        self._kept: list[tuple[TensorType, Replica]] = []

    async def run(self, plan: Plan, body: Block, literals: Block, arrays: Arrays) -> tuple[RunResult, Block]:
        check_fit(self._device, plan, arrays)
        nbytes = pack(plan.output_types)[1]
        self._unadmitted_bytes = nbytes if nbytes > INLINE_BYTES else 0
        ran, payload = await self._residency.with_room(self._node, lambda: self._try(plan, [body, literals], arrays))
        try:
            return ran, await transport.as_block(await self._node.unwrap(payload), self._resources)
        except DeviceUnavailable as error:
            raise lost_after_its_start(error) from None

    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        storages = [self._resources.defer(self._residency.release, Storage(tensor)) for tensor, _ in self._kept]
        try:
            for storage, (_, replica) in zip(storages, self._kept, strict=True):
                self._residency.enter(storage, replica)
            self._kept = []
            for storage in itertools.compress(storages, on_disk):
                await self._residency.persist(storage)
        except (ArrayNotFound, DeviceUnavailable) as error:
            raise lost_after_its_start(self._node.lost.result() if self._node.lost.done() else error) from None
        return storages

    def close(self) -> None:
        for _, replica in self._kept:
            replica.close()
        self._kept = []

    async def _try(self, plan: Plan, blocks: Sequence[Block], arrays: Arrays) -> tuple[RunResult, Payload]:
        device, code = self._device, self._code
        self.close()
        with contextlib.ExitStack() as pins:
            read = [(await self._bring(storage, tensor, pins), tensor.nbytes) for storage, tensor in arrays]
            builds = [(ref, await self._share(binary)) for ref, binary in code.builds.items()]
            models = [await self._share(model) for model in code.models]
            self._kept = [(tensor, Replica(self._node, tensor.nbytes)) for tensor in plan.kept_types]
            job = calls.RunJob(device.id, plan, read, [each.id for _, each in self._kept], code.job, builds, models)
            lane = device.lane(self._resources.owner if code.is_users else None)
            call = functools.partial(lane.call, job, calls.JobRan, blocks, self._budget)
            result, payload = await self._once_admitted(call)
            self._node.locations |= result.moved
        return result.ran, payload

    async def _bring(self, storage: Storage, tensor: TensorType, pins: contextlib.ExitStack) -> int:
        while not (replica := self._residency.replica(storage, self._node)) or replica.nbytes < tensor.nbytes:
            await wait_for(self._residency.replicate(storage, self._node), self._budget)
        return pins.enter_context(replica.pinned()).id

    async def _share(self, file: Window) -> int:
        if not (sharing := self._node.share(file)).done():
            await wait_for(sharing, self._budget)
        return file.handle.id
