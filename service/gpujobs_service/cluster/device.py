"""Another node's device. Its jobs wait here, so a node that is lost takes only those that were running."""

from gpujobs.core.models import Interface
from gpujobs.core.records import DeviceState
from gpujobs_service.cluster import calls
from gpujobs_service.cluster.lane import PACKET_S, RemoteTransport
from gpujobs_service.cluster.node import Node
from gpujobs_service.cluster.residency import ClusterResidency
from gpujobs_workers.devices.device import Device
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Build, Built, Loaded
from gpujobs_workers.memory.buffers import Window
from gpujobs_workers.scheduling.call import Call, CallContext, wait_for
from gpujobs_workers.scheduling.lane import Lane


class RemoteDevice(Device):
    def __init__(
        self, device_id: str, spec: DeviceSpec, node: Node, residency: ClusterResidency, max_queued: int
    ) -> None:
        super().__init__(device_id, spec, node.name, max_queued)
        self.node = node
        self.builtin = Lane(device_id, max_queued, RemoteTransport(node), RemoteTransport(node))
        self.short_jobs = 0
        self.short_s = 0.0
        """How many of its jobs can share a packet, and how long they will take."""
        self._residency = residency
        self._user_lanes: dict[str, Lane] = {}

    @property
    def state(self) -> DeviceState:
        return self.node.conditions[self.id].state

    @property
    def load(self) -> int:
        """Short jobs count by the packet, so they fill one before any goes to another node."""
        return max(super().load - self.short_jobs, 0) + int(self.short_s / PACKET_S)

    @property
    def lanes(self) -> list[Lane]:
        return [self.builtin, *self._user_lanes.values()]

    def user_lane(self, owner: str) -> Lane:
        if owner not in self._user_lanes:
            self._user_lanes[owner] = Lane(self.id, self._max_queued, RemoteTransport(self.node))
        return self._user_lanes[owner]

    async def build(self, request: Build, context: CallContext) -> Built:
        return (await self.user_lane(context.owner).call(Call(calls.Compile(self.id, request), context), Built))[0]

    async def load_model(self, model: Window, context: CallContext, *, is_batched: bool) -> Interface:
        await self._residency.with_room(self.node, lambda: wait_for(self.node.share(model), context))
        call = Call(calls.LoadModel(self.id, model.handle.id, is_batched), context)
        return (await self.user_lane(context.owner).call(call, Loaded))[0].interface
