"""A queue with one worker at its end, and everything that keeps that worker honest: deadlines, restarts, back-off."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from gpujobs.core.errors import DeviceUnavailable, Error, ShuttingDown, WorkerLost
from gpujobs.core.records import DeviceState, Role
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.busy_polling import keep_polling, should_poll
from gpujobs_workers.ipc.messages import Build, Failed, HoldDevice, Load, Proceed, R, Request, Result
from gpujobs_workers.memory.buffers import Block, Handle
from gpujobs_workers.process.start import Spare, start_worker
from gpujobs_workers.process.watchdog import blame, limit_memory, limit_time, phase_of
from gpujobs_workers.process.worker import Reply, Worker, WorkerExit
from gpujobs_workers.scheduling.line import Line
from gpujobs_workers.scheduling.policy import Budget, Policy

log = logging.getLogger("gpujobs")

_FAILED_AFTER_STARTS = 3
_FIRST_BACKOFF_S, _LAST_BACKOFF_S = 0.2, 10.0
_DELIVERIES = 3


class Lane(Line):
    """A built-in lane always has a worker. Any other starts one when it is called, and lets it go when idle."""

    def __init__(
        self,
        name: str,
        role: Role,
        device: DeviceSpec | None,
        policy: Policy,
        physical: PhysicalDevice,
        on_fault: Callable[[Error], None] = lambda _: None,
        spare: Spare | None = None,
    ) -> None:
        super().__init__(name, policy.max_queued)
        self.state: DeviceState = "starting"
        self.failure = ""
        """Why the last start failed."""
        self.worker: Worker | None = None
        self.running: Request | None = None
        self._role = role
        self._device = device
        self._policy = policy
        self._physical = physical
        physical.users.append(self)
        self._on_fault = on_fault
        self._spare = spare
        self._keeper: asyncio.Task[None] | None = None
        self._last_used = 0.0
        self._closed = False

    @property
    def idle_s(self) -> float:
        return 0 if self.busy or self.queued else time.monotonic() - self._last_used

    def start(self, begun: Worker | None = None) -> None:
        """`begun` is a process that has not been opened yet."""
        if self._keeper is None and not self._closed:
            self.state, self.worker = "starting", begun
            self._keeper = asyncio.create_task(self._keep())

    async def settled(self) -> None:
        """Wait for the first start to succeed or be given up on."""
        while self.state == "starting":
            await self._changed.wait()

    async def close(self) -> None:
        self._closed = True
        if self._keeper:
            self._keeper.cancel()
        self._enter("failed")
        if worker := self.worker:
            worker.on_exit = None
            worker.kill(ShuttingDown("the service is stopping"))
            await worker.exited

    async def call(
        self,
        request: Request,
        blocks: Sequence[Block],
        expected: type[R],
        budget: Budget,
        handles: Sequence[Handle] = (),
        on_turn: Callable[[], None] | None = None,
    ) -> tuple[R, Reply]:
        """`on_turn` can give the turn up, by raising."""
        self._check_room(budget.owner)
        self.start()
        await self._wait(budget, for_turn=True)
        try:
            if on_turn:
                on_turn()
            for attempt in range(_DELIVERIES):
                if attempt:
                    await self._wait(budget, for_turn=False)
                if answer := await self._deliver(request, blocks, handles, budget):
                    if isinstance(answer.result, Failed):
                        budget.ran = answer.result.ran
                    return await self._expect(expected, answer.result), answer
            raise WorkerLost(f"the workers of {self.name} keep dying before they start the job")
        finally:
            self._last_used = time.monotonic()
            self._turn.release()

    def _usable(self) -> bool:
        if self._closed:
            raise ShuttingDown("the service is stopping")
        if self.state == "failed":
            raise DeviceUnavailable(f"{self.name} has failed: {self.failure}")
        return (
            self.state == "ready" and self.worker is not None and self.worker.alive and self._physical.is_open_to(self)
        )

    async def _deliver(
        self, request: Request, blocks: Sequence[Block], handles: Sequence[Handle], budget: Budget
    ) -> Reply | None:
        """None if the worker ended before it read the call, which can therefore go to the next one."""
        worker = self.worker
        assert worker is not None
        self.running = request
        if budget.on_work:
            budget.on_work()
        since = time.monotonic()
        loop = asyncio.get_running_loop()
        deadline = limit_time(worker, budget, phase_of(request))
        cap = None
        if isinstance(request, Build | Load):
            cap = loop.create_task(limit_memory(worker, request, blocks, self._policy.build_memory_bytes))
        if should_poll(self._device, self._role):
            keep_polling(loop)
        try:
            return await worker.call(request, blocks, handles, self._grant)
        except WorkerExit as end:
            if end.call_unread:
                return None
            error = end.cause or WorkerLost(str(end))
            if end.step is not None:
                error.step, error.log = end.step, end.transcript or None
            raise error from None
        finally:
            self.running = None
            self._physical.release(self)
            deadline.cancel()
            if cap:
                cap.cancel()
            budget.worked_s += time.monotonic() - since

    async def _grant(self, asked: HoldDevice) -> Proceed:
        self._physical.release(self)
        return await self._physical.hold(self) if asked.wanted else Proceed()

    async def _expect(self, expected: type[R], result: Result) -> R:
        if isinstance(result, expected):
            return result
        error = result.to_error() if isinstance(result, Failed) else WorkerLost("the worker's reply made no sense")
        if (not isinstance(result, Failed) or result.fatal) and (worker := self.worker):
            worker.kill(error)
            await asyncio.shield(worker.exited)
        raise error

    def _lose(self, end: WorkerExit) -> None:
        end.cause = end.cause or blame(end, None if end.call_unread else self.running, is_users=self._role == "user")
        fields = {"device": self.name, "role": self._role, "code": end.cause.code, "detail": end.cause.reason}
        log.warning("replacing a worker", extra={"fields": fields})
        self._enter("restarting")
        self._on_fault(end.cause)

    async def _keep(self) -> None:
        failures = 0
        while True:
            try:
                worker = await self._open()
            except Error as error:
                failures += 1
                self.failure = error.reason
                if failures == _FAILED_AFTER_STARTS:
                    log.error("no worker will start", extra={"fields": {"device": self.name, "detail": error.reason}})
                    self._enter("failed")
                    self._on_fault(error)
                await asyncio.sleep(min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LAST_BACKOFF_S))
                continue
            if not worker.alive:
                continue
            failures = 0
            worker.on_exit = self._lose
            self._enter("ready")
            if await self._idles_out(worker):
                worker.on_exit = None
                worker.kill(None)
                self.worker = self._keeper = None
                if self._spare:
                    self._spare.relieve(self)
                return

    async def _open(self) -> Worker:
        begun, self.worker = self.worker, None
        self.worker, starting = (
            self._spare.take(self) if self._spare else start_worker(self._role, self._device, self._policy, begun)
        )
        if failure := await asyncio.shield(starting):
            self.worker = None
            raise failure
        return self.worker

    async def _idles_out(self, worker: Worker) -> bool:
        """Wait for the worker to end, or to have been idle for long enough to be let go."""
        idle_s = self._policy.idle_s
        while True:
            await asyncio.wait([worker.exited], timeout=None if self._role == "builtin" else idle_s / 4)
            if worker.exited.done():
                return False
            if self.idle_s > idle_s:
                return True

    def _enter(self, state: DeviceState) -> None:
        self.state = state
        self.wake()
