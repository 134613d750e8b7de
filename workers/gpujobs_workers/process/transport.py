"""A lane's way to a worker process on this machine, and what keeps that worker honest: deadlines and restarts."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence

from gpujobs.core.errors import Cancelled, DeviceUnavailable, Error, ShuttingDown
from gpujobs.core.records import CONFINED_ROLES, DeviceState, Role
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.devices.worker_limit import WorkerLimit
from gpujobs_workers.ipc.busy_polling import keep_polling, should_poll
from gpujobs_workers.ipc.framing import SentReply
from gpujobs_workers.ipc.messages import Build, Failed, HoldDevice, Load, Proceed, Request, Run
from gpujobs_workers.memory.buffers import Buffer
from gpujobs_workers.process.start import Spare, start_worker
from gpujobs_workers.process.watchdog import blame, limit_memory, timed_out
from gpujobs_workers.process.worker import LoadedModel, Worker, WorkerExit
from gpujobs_workers.scheduling.call import Call, Models, Reply
from gpujobs_workers.scheduling.lane import Transport
from gpujobs_workers.scheduling.policy import Policy

log = logging.getLogger("gpujobs")

_FAILED_AFTER_STARTS = 3
_FIRST_BACKOFF_S, _LAST_BACKOFF_S = 0.2, 10.0
_GRACE_S = 0.5
"""How long an abandoned call may go on. Most are about to finish, and a new worker would keep everybody waiting."""
_LONGEST_GRACE_S = 5.0
"""An interrupted model gets up to this long, if loading its worker's models again would take as long."""


class ProcessTransport(Transport):
    """A built-in worker is always running. Any other is started when it is needed, and let go when it is idle."""

    def __init__(
        self,
        role: Role,
        policy: Policy,
        device: DeviceSpec | None = None,
        physical: PhysicalDevice | None = None,
        on_fault: Callable[[Error], None] = lambda _: None,
        spare: Spare | None = None,
        limit: WorkerLimit | None = None,
    ) -> None:
        super().__init__()
        self.state: DeviceState = "starting"
        self.failure = ""
        """Why the last start failed."""
        self.worker: Worker | None = None
        self._role = role
        self._policy = policy
        self._device = device
        self._physical = physical or PhysicalDevice()
        self._physical.users.append(self)
        self._on_fault = on_fault
        self._spare = spare
        self._limit = limit
        self._polls = should_poll(device, role)
        # A kernel on a CPU device can write anywhere in its worker, so no other job's inputs may be there.
        self._reads_ahead = not (role == "user" and device and device.type == "cpu")
        self._loop = asyncio.get_running_loop()
        self._state_changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._companion: asyncio.Task[None] | None = None
        """A task that lasts as long as the current call: it limits a build's memory, or grants the device."""
        self._culprit: Call | None = None
        """The call for which the worker was killed."""
        self._overdue: Call | None = None
        """The call that was interrupted at its deadline."""
        self._due_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._last_used = 0.0
        self._ready_since = 0.0
        self._is_paused = False
        self._is_closed = False

    @property
    def running(self) -> Request | None:
        return self.in_flight[0].request if self.in_flight else None

    @property
    def idle_s(self) -> float:
        return 0 if self.in_flight or self.lane.wants(self) else time.monotonic() - self._last_used

    @property
    def ready_s(self) -> float:
        return time.monotonic() - self._ready_since if self._ready_since else 0

    @property
    def is_started(self) -> bool:
        return self._keeper is not None

    @property
    def has_the_device(self) -> bool:
        """This is false while another worker's timed step has the device to itself."""
        return self._physical.is_open_to(self)

    @property
    def models(self) -> dict[int, LoadedModel]:
        return self.worker.models if self.worker and self.worker.alive else {}

    @property
    def is_pinned(self) -> bool:
        return any(map(self.lane.is_pinned, self.models))

    def is_running(self, models: Models) -> bool:
        return any(call.models == models and not isinstance(call.request, Load) for call in self.in_flight)

    def unload(self, model_id: int) -> None:
        if self.worker and self.worker.alive:
            self.worker.withdraw(model_id)

    def pause(self, is_paused: bool) -> None:
        if self._is_paused and not is_paused:
            self.wake()
        self._is_paused = is_paused

    def start(self, begun: Worker | None = None) -> None:
        """`begun` is a process that has not been opened yet."""
        if self._keeper is None and not self._is_closed:
            self.state = "starting"
            self.worker = begun
            self._last_used = time.monotonic()
            self._keeper = asyncio.create_task(self._keep_running())
            if self._spare:
                self._spare.expect(self)

    def let_go(self) -> None:
        """End a worker that has no calls, or the attempts to start one. The next call starts another."""
        if self._keeper:
            self._keeper.cancel()
        if self.worker:
            self.worker.on_exit = None
            self.worker.kill(None)
        self.worker = self._keeper = None
        self._ready_since = 0.0
        self.state = "starting"
        if self._spare:
            self._spare.relieve(self)
        if self._limit:
            self._limit.release(self)

    async def settled(self) -> None:
        """Wait for the first start to succeed or be given up on."""
        while self.state == "starting":
            await self._state_changed.wait()

    async def close(self) -> None:
        self._is_closed = True
        if self._keeper:
            self._keeper.cancel()
        self._enter("failed")
        if worker := self.worker:
            worker.kill(ShuttingDown("the service is stopping"))
            await worker.exited

    def wake(self) -> None:
        self._loop.call_soon(self.lane.dispatch)

    def is_ready(self) -> bool:
        if self.state == "ready" and self.worker:
            return self.worker.alive and not self._is_paused and self._physical.is_open_to(self)
        if self._is_closed:
            raise ShuttingDown("the service is stopping")
        if self._limit:
            self._limit.request(self)
        elif self is self.lane.primary:
            self.start()
        if self.state == "failed":
            raise DeviceUnavailable(f"{self.lane.name} has failed: {self.failure}")
        return False

    def has_room_for(self, call: Call, now: float) -> bool:
        return self._reads_ahead and super().has_room_for(call, now)

    def send(self, calls: Sequence[Call]) -> None:
        assert self.worker
        self.worker.send(calls)
        if self._polls and not calls[0].context.is_background:  # Polling would hold up the database's thread.
            keep_polling(self._loop)

    def watch(self, call: Call) -> None:
        context = call.context
        self._due_at = self.started_at + context.timeout_s - context.worked_s
        if call.outcome.done():
            self.abandon(call)
        elif self._due_at < self._timer_at:
            self._set_timer()
        if not call.is_pipelined and isinstance(call.request, Build | Load) and self.worker:
            most_bytes = self._policy.build_memory_bytes
            self._companion = asyncio.create_task(limit_memory(self.worker, call.request, call.blocks, most_bytes))
            if self._spare and isinstance(call.request, Load):
                self._spare.expect_models()

    def abandon(self, call: Call) -> None:
        if call is self.in_flight[0]:
            # A load cannot be interrupted, and is not worth the worker's other models.
            if not (isinstance(call.request, Load) and self.models):
                self._due_at = time.monotonic() + self._interrupt(call)
            self._set_timer()

    def _interrupt(self, call: Call) -> float:
        """Ask a call to end, if it is one that can. Returns how long to wait for that."""
        if not (call.models and self.worker):
            return min(self._due_at - time.monotonic(), _GRACE_S)
        self.worker.interrupt(call)
        return min(max(sum(model.load_s for model in self.models.values()), _GRACE_S), _LONGEST_GRACE_S)

    def _set_timer(self) -> None:
        """One timer serves all calls. It is only moved when a deadline comes sooner, or when it fires."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = self._due_at
        self._timer = self._loop.call_later(self._due_at - time.monotonic(), self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer_at = math.inf
        if not self.in_flight:
            return
        call = self.in_flight[0]
        if self._role != "user" and len(self.in_flight) > 1 and not call.outcome.done():
            # These reply together, and a new worker may be compiling for any of them.
            self._due_at = max(self._due_at, self.started_at + max(each.context.timeout_s for each in self.in_flight))
        if time.monotonic() < self._due_at:
            self._set_timer()
        elif call.outcome.done():
            self._kill(call, Cancelled("the worker was stopped because its job was cancelled"))
        elif call.models and call is not self._overdue:
            self._overdue = call
            self._due_at = time.monotonic() + self._interrupt(call)
            self._set_timer()
        else:
            self._kill(call, timed_out(call.context.timeout_s, call.request))

    def _kill(self, culprit: Call, cause: Error) -> None:
        if self.worker and self.worker.alive:
            self._culprit = culprit
            self.worker.kill(cause)

    def _receive(self, replies: list[SentReply], fds: list[int]) -> None:
        in_flight = self.in_flight
        if not 0 < len(replies) <= len(in_flight):
            raise ValueError("it was not asked for")
        if not in_flight[0].is_pipelined:
            if isinstance(replies[0].result, HoldDevice) and not fds:
                self._end_companion()
                self._companion = asyncio.create_task(self._grant(replies[0].result))
                return
            self._end_companion()
            self._physical.release(self)
        now = self._last_used = time.monotonic()
        # Calls that reply together share their time in proportion to what each was expected to take.
        calls = list(itertools.islice(in_flight, len(replies)))
        scale = (now - self.started_at) / sum([call.expected_s for call in calls])
        for call, sent in zip(calls, replies, strict=True):
            if not isinstance(sent.result, call.expected):
                if not isinstance(sent.result, Failed):
                    raise ValueError("it is of the wrong kind")
                if sent.result.fatal:
                    call.context.result = sent.result.ran
                    self._kill(call, sent.result.to_error())
                    return
                if call is self._overdue:
                    late = timed_out(call.context.timeout_s, call.request)
                    late.step = sent.result.step
                    sent.result = Failed.from_error(late)
            is_plain = call.is_pipelined and not fds and sent.data is not None
            reply = Reply(sent.result, sent.data or b"") if is_plain else self._with_descriptors(call, sent, fds)
            self.lane.finish(self, call, reply, call.expected_s * scale, now)
        self._overdue = None
        self.lane.advance(self, now)

    def _with_descriptors(self, call: Call, sent: SentReply, fds: list[int]) -> Reply:
        has_file = sent.data is None
        kept = sum(ref.shared for ref in call.request.keeping) if isinstance(call.request, Run) else 0
        if has_file and self._role != "converter":
            raise ValueError("its data is missing")
        if len(fds) != (0 if isinstance(sent.result, Failed) else kept + has_file):
            raise ValueError(f"it has {len(fds)} descriptors")
        return Reply(sent.result, Buffer(fds.pop()) if sent.data is None else sent.data, fds[:])

    async def _grant(self, asked: HoldDevice) -> None:
        self._physical.release(self)
        proceed = await self._physical.hold(self) if asked.wanted else Proceed()
        if self.worker:
            self.worker.tell(proceed)

    def _end_companion(self) -> None:
        if self._companion:
            self._companion.cancel()
            self._companion = None

    def _lose(self, end: WorkerExit) -> None:
        """Fail the call that the worker had started, or was killed for, and queue the others again."""
        now = time.monotonic()
        self._end_companion()
        self._physical.release(self)
        started = next((call for call in self.in_flight if call.number == end.progress.call), None)
        culprit, self._culprit = self._culprit or started, None
        self._overdue = None
        error = end.cause or blame(end, started.request if started else None, is_users=self._role in CONFINED_ROLES)
        if not self._is_closed:
            fields = {"device": self.lane.name, "role": self._role, "code": error.code, "detail": error.reason}
            log.warning("replacing a worker", extra={"fields": fields})
            self.state = "restarting"
            self._on_fault(error)
        if culprit:
            if culprit is started and end.progress.step is not None and error.step is None:
                error.step, error.log = end.progress.step, end.transcript or None
            self.lane.finish(self, culprit, error, now - self.started_at, now)
        self.lane.requeue(self, is_explained=culprit is not None)
        self.lane.dispatch()

    async def _keep_running(self) -> None:
        failures = 0
        while True:
            try:
                worker = await self._open()
            except Error as error:
                failures += 1
                self.failure = error.reason
                if failures == _FAILED_AFTER_STARTS:
                    fields = {"device": self.lane.name, "detail": error.reason}
                    log.error("no worker will start", extra={"fields": fields})
                    self._on_fault(error)
                    self._enter("failed")
                await asyncio.sleep(min(_FIRST_BACKOFF_S * 2 ** min(failures - 1, 16), _LAST_BACKOFF_S))
                continue
            if not worker.alive:
                continue
            failures = 0
            worker.on_exit = self._lose
            worker.on_replies = self._receive
            self._ready_since = self._ready_since or time.monotonic()  # A crash does not begin a new turn.
            self._enter("ready")
            if await self._idles_out(worker):
                self.let_go()
                return

    async def _open(self) -> Worker:
        begun, self.worker = self.worker, None
        self.worker, starting = (
            self._spare.take() if self._spare else start_worker(self._role, self._device, self._policy, begun)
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
            if self.idle_s > idle_s and not self.is_pinned:
                return True

    def _enter(self, state: DeviceState) -> None:
        self.state = state
        self._state_changed.set()
        self._state_changed = asyncio.Event()
        self.lane.dispatch()
