"""A device, as the front end sees it: a lane for built-in ops, and one for each owner's own code."""

import asyncio
import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import UTC, datetime

from gpujobs._errors import Error
from gpujobs._models import Interface
from gpujobs._programs import Program
from gpujobs._records import Fault, Role
from gpujobs_workers.buffers import Block, Handle, Window
from gpujobs_workers.builds import Binary, Builds, build_key, toolchain
from gpujobs_workers.card import Card
from gpujobs_workers.lane import Lane, queue_full
from gpujobs_workers.messages import Build, Built, Load, Loaded, Measure, Measured, Ran, Run
from gpujobs_workers.policy import Budget, Policy
from gpujobs_workers.process import Answer, Worker
from gpujobs_workers.spec import DeviceSpec
from gpujobs_workers.start import Spare

_MEASURE_S = 3.0
_MEASURE_PATIENCE_S = 0.1
_SIDE_IDLE_S = 30


class Device:
    def __init__(self, device_id: str, spec: DeviceSpec, policy: Policy, card: Card, builds: Builds) -> None:
        self.id = device_id
        self.backend = spec.backend
        self.type = spec.type
        self.spec = spec
        self.card = card
        self.restarts = 0
        self.free_bytes: int | None = None
        self.builtin = Lane(device_id, "builtin", spec, policy, card, self._record_fault)
        self.side = Lane(device_id, "probe", spec, dataclasses.replace(policy, idle_s=_SIDE_IDLE_S), card)
        """For a health check beside a long job."""
        self._policy = policy
        self._expected: Counter[str] = Counter()
        self._last_fault: tuple[str | None, Fault] | None = None
        self._user_lanes: dict[str, Lane] = {}
        self._spare = Spare(spec, policy, card)
        self._builds = builds
        self._toolchain = toolchain(spec)
        self._measuring: asyncio.Task[None] | None = None

    @property
    def lanes(self) -> list[Lane]:
        return [self.builtin, self.side, *self._user_lanes.values()]

    @property
    def queued(self) -> int:
        return self._expected.total() + sum(lane.queued for lane in self.lanes)

    @property
    def load(self) -> int:
        return self._expected.total() + sum(lane.load for lane in self.lanes)

    @property
    def workers(self) -> list[tuple[Role, Worker]]:
        found = [(lane.worker.role, lane.worker) for lane in self.lanes if lane.worker and lane.worker.alive]
        return [*found, ("spare", spare)] if (spare := self._spare.ready) else found

    def _waiting(self, owner: str) -> int:
        return self._expected[owner] + sum(lane.queued_by[owner] for lane in self.lanes)

    def check_queue(self, owner: str) -> None:
        """For a job that is to wait outside its lanes."""
        if (waiting := self._waiting(owner)) >= self._policy.max_queued:
            raise queue_full(self.id, waiting)

    @contextlib.contextmanager
    def expecting(self, owner: str) -> Iterator[None]:
        """Counts a job that is waiting for this device, but not yet in one of its lanes."""
        self._expected[owner] += 1
        try:
            yield
        finally:
            self._expected[owner] -= 1

    def last_fault(self, reader: str) -> Fault | None:
        """What a kernel did, and printed, is its owner's business."""
        if self._last_fault is None:
            return None
        owner, fault = self._last_fault
        return fault if owner in (None, reader) else fault | {"detail": "in another key's job"}

    async def close(self) -> None:
        await asyncio.gather(*(lane.close() for lane in self.lanes))
        if spare := self._spare.drop():
            await spare.exited

    async def build(
        self,
        owner: str,
        program_id: str,
        names: tuple[str, ...],
        fetch: Callable[[], Awaitable[Program]],
        budget: Budget,
    ) -> Binary:
        """The program is only fetched if it has to be compiled. The caller pins the result before it next waits."""
        key = build_key(owner, self._toolchain, program_id, names)
        if binary := await self._builds.find(key):
            return binary
        before_s = budget.worked_s
        try:
            built, _ = await self._lane(owner).call(Build(await fetch(), names), [], Built, budget)
        finally:
            budget.build_s += budget.worked_s - before_s
        return await self._builds.add(key, built)

    async def load_model(self, owner: str, model: Window, budget: Budget) -> Interface:
        """Check a model by loading it. It is then ready for its first job."""
        loaded, _ = await self._lane(owner).call(Load(model.handle.id), [model], Loaded, budget)
        return loaded.interface

    async def run(
        self,
        owner: str | None,
        run: Run,
        blocks: Sequence[Block],
        copies: Sequence[Handle],
        budget: Budget,
        on_turn: Callable[[], None] | None = None,
    ) -> tuple[Ran, Answer]:
        """Run in `owner`'s confined worker, or, for None, the built-in one."""
        budget.ran = None
        try:
            ran, answer = await self._lane(owner).call(run, blocks, Ran, budget, copies, on_turn)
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
            self._user_lanes[owner] = Lane(self.id, "user", self.spec, self._policy, self.card, on_fault, self._spare)
        return self._user_lanes[owner]

    def _record_fault(self, error: Error, owner: str | None = None) -> None:
        self.restarts += 1
        fault = Fault(code=error.code, detail=error.reason, time=datetime.now(UTC).isoformat("T", "seconds"))
        self._last_fault = owner, fault
