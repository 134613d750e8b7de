"""A job on a device, with the arrays that it reads and those that it leaves behind."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from gpujobs.core.check.plan import Plan
from gpujobs.core.errors import OutOfMemory, QueueTimeout
from gpujobs.core.graph import TensorType
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.devices.device import Device
from gpujobs_workers.ipc.messages import BuildRef, RunResult
from gpujobs_workers.memory.buffers import Block, ResourceScope, Window
from gpujobs_workers.scheduling.policy import Budget

T = TypeVar("T")

Arrays = Sequence[tuple[Storage, TensorType]]
"""Each with the type that it had when the job was accepted."""

_SHORTEST_WAIT_S = 0.01
_moves: set[asyncio.Future[Any]] = set()


class Code(NamedTuple):
    """What a job brings besides built-in ops. With any, it runs in its owner's confined worker."""

    job: str
    builds: dict[BuildRef, Window]
    models: Sequence[Window]

    @property
    def is_users(self) -> bool:
        return bool(self.builds or self.models)


class _NoRoom(Exception):
    """For the outputs. The job gives up its turn, and waits for memory."""


class Execution(ABC):
    def __init__(self, resources: ResourceScope, budget: Budget, code: Code) -> None:
        self._resources = resources
        self._budget = budget
        self._code = code
        self._unadmitted_bytes = 0
        resources.defer(type(self).close, self)

    @abstractmethod
    async def run(self, plan: Plan, body: Block, literals: Block, arrays: Arrays) -> tuple[RunResult, Block]:
        """The block begins with the outputs. This can be cancelled, and changes nothing."""

    @abstractmethod
    async def collect(self, on_disk: Sequence[bool]) -> list[Storage]:
        """What the job kept. The holdings hold each, and whoever wants one for longer adds to its holders."""

    @abstractmethod
    def close(self) -> None:
        """Drop what was reserved for results that are not wanted after all."""

    async def _once_admitted(self, call: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
        """`call` is given the `on_turn` for its lane."""
        while True:
            try:
                return await call(self._admit)
            except _NoRoom:
                await wait_for(self._resources.account.wait_for_room(self._unadmitted_bytes), self._budget)

    def _admit(self) -> None:
        """The outputs take no memory until the job's turn has come."""
        if self._unadmitted_bytes and not self._resources.account.try_to_admit(self._unadmitted_bytes):
            raise _NoRoom
        self._unadmitted_bytes = 0


def check_fit(device: Device, plan: Plan, arrays: Arrays) -> None:
    needed = sum(tensor.nbytes for tensor in (*dict(arrays).values(), *plan.kept_types))
    if needed > device.spec.total_bytes:
        raise OutOfMemory(f"the job's arrays take {needed:,} bytes, but {device.id} has {device.spec.total_bytes:,}")


async def wait_for(move: Awaitable[T], budget: Budget) -> T:
    """A move counts as waiting. It runs to its end even if the job is given up, so it is never left half done."""
    since = time.monotonic()
    task = asyncio.ensure_future(move)
    _moves.add(task)
    task.add_done_callback(_forget)
    limit = budget.queue_timeout_s
    try:
        async with asyncio.timeout(None if limit is None else max(limit - budget.queued_s, _SHORTEST_WAIT_S)):
            return await asyncio.shield(task)
    except TimeoutError:
        raise QueueTimeout(
            f"waited its queue_timeout_s, {limit:g} s, for memory or for its arrays to be moved"
        ) from None
    finally:
        budget.queued_s += time.monotonic() - since


def _forget(move: asyncio.Future[Any]) -> None:
    _moves.discard(move)
    if not move.cancelled():
        move.exception()  # Its job has heard of any, or has gone.
