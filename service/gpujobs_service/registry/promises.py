"""A promise stands for an id that an unfinished job will keep. A job that reads such an id waits for its value."""

import asyncio
from collections.abc import Awaitable, Callable

from gpujobs.core.errors import Conflict, ShuttingDown
from gpujobs.core.graph import TensorType
from gpujobs_service.db.database import Key, Transaction
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.memory.buffers import ResourceScope
from gpujobs_workers.scheduling.execution import ArrayValue

Saver = Callable[[Storage], Awaitable[Transaction | None]]
"""A saver puts a promised value on disk for an async job that reads it, and returns the transaction that records so."""


class Promise:
    """One job's undertaking to keep one id. It is settled when the job has kept it, or has ended without doing so."""

    type: TensorType | None = None
    """The type that the value will have, if that is known."""
    value: ArrayValue | None = None
    resources: ResourceScope | None = None
    """The resources of the job that made the promise."""
    readers = 0
    is_closing = False
    """Whether the value is being committed, so that it is too late to add a saver."""
    is_settled = False
    _is_postponed = False
    _decided: asyncio.Event | None = None

    def __init__(self, key: Key, job_id: str, unsettled: list["Promise"]) -> None:
        self.key = key
        self.job_id = job_id
        self.savers: list[Saver] = []
        self._unsettled = unsettled
        """All the promises for this id, in the order in which their jobs were accepted."""
        unsettled.append(self)

    @property
    def is_next(self) -> bool:
        return self._unsettled[0] is self

    async def wait(self) -> None:
        """Wait until the promise is settled. Raises `ShuttingDown` if its job is left for the next start."""
        if not self.is_settled and not self._is_postponed:
            if self.resources:
                self.resources.account.expedite()
            self._decided = self._decided or asyncio.Event()
            await self._decided.wait()
        if not self.is_settled:
            raise ShuttingDown("the service is stopping")

    async def wait_for_earlier(self) -> None:
        """Wait for the id's earlier promises, so that the id ends up with the value of the job accepted last."""
        while not self.is_next:
            await self._unsettled[self._unsettled.index(self) - 1].wait()

    def settle(self, storage: Storage | None) -> None:
        """Give the readers their value, each with a hold on it; or, for None, break the promise."""
        if storage:
            storage.holders += self.readers
            self.value = storage, storage.type
        self.is_settled = True
        self.resources = None
        self._unsettled.remove(self)
        if self._decided:
            self._decided.set()

    def postpone(self) -> None:
        """Leave the promise open until the next start, so that no job overtakes the one that made it."""
        self._is_postponed = True
        if self._decided:
            self._decided.set()

    def broken(self) -> Conflict:
        return Conflict(f"job {self.job_id} was to keep {self.key[1]!r}, which this job reads, but did not succeed")


Snapshot = dict[str, ArrayValue | Promise]
"""A snapshot has the values or promises that ids stood for when a job was accepted."""
