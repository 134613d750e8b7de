"""A device of this machine: a lane for built-in ops, and one for each owner's own code."""

import asyncio
import contextlib
import dataclasses
import functools
import socket
from collections.abc import Callable, Sequence

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import Error
from gpujobs.core.models import Interface
from gpujobs.core.records import DeviceState, Fault, Role
from gpujobs_workers.devices.device import Device, fault_of
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Build, Built, Load, Loaded, Measure, Measured, Run, RunResult
from gpujobs_workers.memory.buffers import Block, Handle, Window
from gpujobs_workers.process.start import Spare
from gpujobs_workers.process.worker import Reply, Worker
from gpujobs_workers.scheduling.lane import Lane
from gpujobs_workers.scheduling.policy import Budget, Policy

_MEASURE_S = 3.0
_MEASURE_PATIENCE_S = 0.1
_PROBE_IDLE_S = 30


class LocalDevice(Device):
    def __init__(self, device_id: str, spec: DeviceSpec, policy: Policy, physical: PhysicalDevice) -> None:
        super().__init__(device_id, spec, socket.gethostname(), policy.max_queued)
        self.physical = physical
        self.restarts = 0
        self.last_fault: Fault | None = None
        self.faulty_owner: str | None = None
        self.free_bytes: int | None = None
        self.builtin = Lane(device_id, "builtin", spec, policy, physical, self._record_fault)
        self.probe_lane = Lane(device_id, "probe", spec, dataclasses.replace(policy, idle_s=_PROBE_IDLE_S), physical)
        """For a health check beside a long job."""
        self._policy = policy
        self._user_lanes: dict[str, Lane] = {}
        self._spare = Spare(spec, policy, physical)
        self._measuring: asyncio.Task[None] | None = None

    @property
    def state(self) -> DeviceState:
        return self.builtin.state

    @property
    def lanes(self) -> list[Lane]:
        return [self.builtin, self.probe_lane, *self._user_lanes.values()]

    @property
    def workers(self) -> list[tuple[Role, Worker]]:
        found = [(lane.worker.role, lane.worker) for lane in self.lanes if lane.worker and lane.worker.alive]
        return [*found, ("spare", spare)] if (spare := self._spare.ready) else found

    async def close(self) -> None:
        await asyncio.gather(*(lane.close() for lane in self.lanes))
        if spare := self._spare.drop():
            await spare.exited

    async def build(self, request: Build, budget: Budget) -> Built:
        return (await self._lane(budget.owner).call(request, [], Built, budget))[0]

    async def load_model(self, model: Window, budget: Budget) -> Interface:
        loaded, _ = await self._lane(budget.owner).call(Load(model.handle.id), [model], Loaded, budget)
        return loaded.interface

    async def run_plain(self, plan: Plan, body: bytes, literals: Block, budget: Budget) -> Block:
        _, answer = await self.builtin.call(Run(plan.graph, count=plan.count), [b"", body, literals], RunResult, budget)
        return answer.data

    async def run(
        self,
        owner: str | None,
        run: Run,
        blocks: Sequence[Block],
        copies: Sequence[Handle],
        budget: Budget,
        on_turn: Callable[[], None] | None = None,
    ) -> tuple[RunResult, Reply]:
        """Run in `owner`'s confined worker, or, for None, the built-in one."""
        budget.ran = None
        try:
            ran, answer = await self._lane(owner).call(run, blocks, RunResult, budget, copies, on_turn)
        except Error:
            budget.count_building(budget.ran)
            raise
        budget.count_building(ran)
        return ran, answer

    def distrust(self, owner: str | None, error: Error) -> Error:
        """The worker's last reply was not its job's, which may yet come, and be taken for the next one's."""
        if worker := self._lane(owner).worker:
            worker.kill(error)
        return error

    async def refresh(self) -> None:
        """Bring `free_bytes` up to date, if the worker can say at once."""
        if self.builtin.state == "ready" and not self.builtin.busy:
            if self._measuring is None or self._measuring.done():
                self._measuring = asyncio.create_task(self._measure())
            await asyncio.wait([self._measuring], timeout=_MEASURE_PATIENCE_S)

    async def _measure(self) -> None:
        with contextlib.suppress(Error):
            measured, _ = await self.builtin.call(Measure(), [], Measured, Budget(_MEASURE_S, _MEASURE_PATIENCE_S))
            self.free_bytes = measured.free_bytes

    def _lane(self, owner: str | None) -> Lane:
        if owner is None:
            return self.builtin
        if owner not in self._user_lanes:
            on_fault = functools.partial(self._record_fault, owner=owner)
            self._user_lanes[owner] = Lane(
                self.id, "user", self.spec, self._policy, self.physical, on_fault, self._spare
            )
        return self._user_lanes[owner]

    def _record_fault(self, error: Error, owner: str | None = None) -> None:
        self.restarts += 1
        self.faulty_owner, self.last_fault = owner, fault_of(error)
