"""The front end's proxy for a node. A node that stays silent is declared lost, which ends every call to it."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from gpujobs.core.errors import DeviceUnavailable, Error, ShuttingDown
from gpujobs_service.cluster import calls, transport
from gpujobs_service.cluster.calls import NodeCall, NodeReply
from gpujobs_service.cluster.transport import Actor, Payload, Payloads
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.devices.device import Condition
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.ipc.messages import Failed, R
from gpujobs_workers.memory.buffers import Block, Window, view_of

log = logging.getLogger("gpujobs")

T = TypeVar("T")

_HEARTBEAT_S = 1.0
_TICK_S = 0.25
_REFRESH_S = 0.5
_STOP_S = 3.0


class Node:
    def __init__(self, name: str, silence_s: float) -> None:
        self.name = name
        self.actor: Actor | None = None
        self.lost: asyncio.Future[Error] = asyncio.Future()
        """This future is resolved when the node is lost, with the error that calls get from then on."""
        self.lost_at: float | None = None
        self.conditions: dict[str, Condition] = {}
        self.locations: calls.Locations = {}
        self._silence_s = silence_s
        self._ids = itertools.count(1)
        self._cancelled: set[int] = set()
        self._forgotten: list[int] = []
        self._files: dict[int, asyncio.Task[None]] = {}
        self._urged = asyncio.Event()
        self._next_heartbeat: asyncio.Future[None] = asyncio.Future()
        self._is_thorough = False
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_stopped(self) -> bool:
        return self.lost.done() and isinstance(self.lost.result(), ShuttingDown)

    def check(self) -> None:
        if self.lost.done():
            raise type(error := self.lost.result())(error.reason)

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(error := DeviceUnavailable(f"the node {self.name} was lost: {reason}"))
            self.lost_at = time.monotonic()
            self.conditions = {device: each.failed(error) for device, each in self.conditions.items()}

    async def stop(self) -> None:
        if not self.lost.done():
            self.lost.set_result(ShuttingDown("the service is stopping"))
            if self._watcher:
                with contextlib.suppress(RayError, TimeoutError):
                    await asyncio.wait_for(transport.exchange(self.actor, NodeCall(calls.Stop())), _STOP_S)

    async def unless_lost(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        try:
            await self._until(task)
        finally:
            task.cancel()
        return self._outcome(task)

    async def call(
        self,
        request: calls.Request,
        expected: type[R],
        payloads: Payloads = (),
        source: "Node | None" = None,
    ) -> tuple[R, Payload]:
        """Call the node. However this returns, the node has finished with the call. Losing `source` cancels it."""
        self.check()
        call_id = self.new_call_id()
        pending = asyncio.create_task(self._exchange(NodeCall(request, call_id), payloads))
        try:
            await self._until(pending, (source or self).lost)
        finally:
            if not pending.done():
                await to_the_end(self._recall(call_id, pending))
            if pending.done() and not pending.cancelled():
                pending.exception()  # It is of no interest to a caller that was cancelled.
        reply, payload = self._outcome(pending)
        if isinstance(reply.result, Failed):
            raise reply.result.to_error()
        assert isinstance(reply.result, expected)
        return reply.result, payload

    async def send(self, call: NodeCall, payloads: Payloads) -> tuple[NodeReply, Payload]:
        """Make a lane's call. It is only ever cancelled through `recall`."""
        self.check()
        return await self.unless_lost(self._exchange(call, payloads))

    def new_call_id(self) -> int:
        return next(self._ids)

    def recall(self, call_id: int) -> None:
        """Ask the node to cancel a call. Each heartbeat repeats this until `end_call`, in case it comes first."""
        self._cancelled.add(call_id)
        self._urged.set()

    def end_call(self, call_id: int) -> None:
        self._cancelled.discard(call_id)

    async def wrap(self, block: Block) -> Payload:
        return bytes(view_of(block)) if len(block) <= INLINE_BYTES else await self.unless_lost(transport.wrap(block))

    async def unwrap(self, payload: Payload) -> memoryview:
        """Fetch the bytes of a payload that came with a reply."""
        return memoryview(payload) if isinstance(payload, bytes) else await self.unless_lost(transport.unwrap(payload))

    def share(self, file: Window) -> asyncio.Task[None]:
        """Send a file to the node, once.

        When the returned task is done, the node has the file under its handle's id, until the handle is closed.
        """
        if (handle := file.handle).id not in self._files:
            handle.pins += 1
            self._files[handle.id] = asyncio.create_task(self._put(file))
        return self._files[handle.id]

    def forget(self, number: int) -> None:
        self._files.pop(number, None)
        self.locations.pop(number, None)
        if not self.lost.done():
            self._forgotten.append(number)

    def watch(self) -> None:
        self._watcher = asyncio.create_task(self._send_heartbeats())

    async def heartbeat(self) -> None:
        """Wait until the node answers a new heartbeat, or is lost."""
        self._urged.set()
        await self._until(self._next_heartbeat)

    async def refresh(self) -> None:
        self._is_thorough = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.heartbeat(), _REFRESH_S)

    def hear(self, status: calls.Status) -> None:
        self.conditions = status.conditions
        self.locations |= {number: devices for number, devices in status.moved.items() if number in self.locations}
        for level, message, fields in status.log:
            log.log(level, message, extra={"fields": {"node": self.name, **fields}})

    async def _exchange(self, call: NodeCall, payloads: Payloads) -> tuple[NodeReply, Payload]:
        call.forgotten, self._forgotten = self._forgotten, []
        return await transport.exchange(self.actor, call, payloads)

    async def _until(self, *any_of: asyncio.Future[Any]) -> None:
        await asyncio.wait([*any_of, self.lost], return_when=asyncio.FIRST_COMPLETED)

    def _outcome(self, task: asyncio.Task[T]) -> T:
        error = task.exception() if task.done() and not task.cancelled() else None
        if isinstance(error, RayActorError | OutOfMemoryError):
            log.info("Ray failed a call", extra={"fields": {"node": self.name, "detail": str(error)}})
            self.lose(f"Ray reports {type(error).__name__}")
        self.check()
        with transport.translating_errors():
            return task.result()

    async def _recall(self, call_id: int, pending: asyncio.Task[T]) -> None:
        self.recall(call_id)
        await self._until(pending)
        self.end_call(call_id)
        pending.cancel()

    async def _put(self, file: Window) -> None:
        handle = file.handle
        try:
            await self.call(calls.PutFile(handle.id), calls.Done, [await self.wrap(file)])
            handle.on_close.add(self.forget)
        except BaseException:
            del self._files[handle.id]
            raise
        finally:
            handle.unpin()

    async def _send_heartbeats(self) -> None:
        while not self.lost.done():
            self._urged.clear()
            heard, self._next_heartbeat = self._next_heartbeat, asyncio.Future()
            heartbeat, self._is_thorough = calls.Heartbeat(list(self._cancelled), self._is_thorough), False
            deadline = asyncio.create_task(self._lose_if_silent())
            with contextlib.suppress(Error):
                self.hear((await self.call(heartbeat, calls.Status))[0])
            deadline.cancel()
            heard.set_result(None)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._urged.wait(), _HEARTBEAT_S)

    async def _lose_if_silent(self) -> None:
        # The wait is made of many short ones, so that a stall in the front end does not count against the node.
        for _ in range(math.ceil(self._silence_s / _TICK_S)):
            await asyncio.sleep(_TICK_S)
        self.lose(f"it did not answer for {self._silence_s:g} s")
