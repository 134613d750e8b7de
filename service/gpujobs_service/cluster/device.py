"""Another node's device. Its jobs wait here, so a node that is lost takes only those that were running."""

from collections.abc import Callable, Sequence

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import DeviceUnavailable, Error, WorkerLost
from gpujobs.core.models import Interface
from gpujobs.core.records import DeviceState
from gpujobs_service.cluster import calls
from gpujobs_service.cluster.node import Node
from gpujobs_service.cluster.residency import ClusterResidency
from gpujobs_service.cluster.transport import Payload
from gpujobs_workers.devices.device import Device
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Build, Built, Loaded, R
from gpujobs_workers.memory.buffers import Block, Window
from gpujobs_workers.scheduling.execution import wait_for
from gpujobs_workers.scheduling.line import Line
from gpujobs_workers.scheduling.policy import Budget


def lost_after_its_start(error: Error) -> WorkerLost:
    """Such a job is not simply passed to the next node, since it may be what ended this one."""
    return WorkerLost(f"{error.reason}; try again")


class RemoteLane(Line):
    """Feeds one of the node's lanes. The call whose turn it is goes ahead to the node, so that the worker does not wait
    for the network, but it keeps the turn, and counts as queued, until the call before it has ended."""

    def __init__(self, name: str, node: Node, max_queued: int) -> None:
        super().__init__(name, max_queued)
        self._node = node
        self._running: Budget | None = None
        self._next: Budget | None = None

    @property
    def load(self) -> int:
        return self.queued + (self._running is not None)

    async def call(
        self,
        request: calls.Request,
        expected: type[R],
        blocks: Sequence[Block],
        budget: Budget,
        on_turn: Callable[[], None] = lambda: None,
    ) -> tuple[R, Payload]:
        """`on_turn` can give the turn up, by raising."""
        self._check_room(budget.owner)
        await self._wait(budget, for_turn=True)
        self._count(budget.owner, 1)
        worked_s = budget.worked_s
        try:
            on_turn()
            payloads = [await self._node.wrap(block) for block in blocks]  # Before the next call could overtake it.
            self._next = budget
            self._move_up()
            return await self._node.call(request, expected, payloads, budget)
        except DeviceUnavailable as error:
            if self._node.lost.done() and self._running is budget:
                raise lost_after_its_start(error) from None
            raise
        finally:
            if self._running is budget:
                self._running = None
                self._move_up()
            else:
                self._pass_turn(budget, has_started=budget.worked_s > worked_s)

    def _usable(self) -> bool:
        self._node.check()
        return True

    def _move_up(self) -> None:
        if self._running is None and self._next and not self._node.lost.done():
            self._running = self._next
            self._pass_turn(self._running, has_started=True)

    def _pass_turn(self, holder: Budget, *, has_started: bool) -> None:
        self._next = None
        self._count(holder.owner, -1)
        self._turn.release()
        if has_started and holder.on_work:
            holder.on_work()


class RemoteDevice(Device):
    def __init__(
        self, device_id: str, spec: DeviceSpec, node: Node, residency: ClusterResidency, max_queued: int
    ) -> None:
        super().__init__(device_id, spec, node.name, max_queued)
        self.node = node
        self._residency = residency
        self._lanes: dict[str | None, RemoteLane] = {}

    @property
    def state(self) -> DeviceState:
        return self.node.conditions[self.id].state

    @property
    def lanes(self) -> list[RemoteLane]:
        return list(self._lanes.values())

    def lane(self, owner: str | None) -> RemoteLane:
        """To `owner`'s confined worker, or, for None, the built-in one."""
        if owner not in self._lanes:
            self._lanes[owner] = RemoteLane(self.id, self.node, self._max_queued)
        return self._lanes[owner]

    async def build(self, request: Build, budget: Budget) -> Built:
        return (await self.lane(budget.owner).call(calls.Compile(self.id, request), Built, [], budget))[0]

    async def run_plain(self, plan: Plan, body: bytes, literals: Block, budget: Budget) -> Block:
        job = calls.RunJob(self.id, plan, [], [], "", [], [])
        return bytes((await self.lane(None).call(job, calls.JobRan, [body, literals], budget))[1])

    async def load_model(self, model: Window, budget: Budget) -> Interface:
        await self._residency.with_room(self.node, lambda: wait_for(self.node.share(model), budget))
        request = calls.LoadModel(self.id, model.handle.id)
        return (await self.lane(budget.owner).call(request, Loaded, [], budget))[0].interface
