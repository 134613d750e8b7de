"""Calls that wait their turn for one worker, wherever it is."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter

from gpujobs.core.errors import QueueFull, QueueTimeout
from gpujobs_workers.scheduling.fair_queue import Turns
from gpujobs_workers.scheduling.policy import Budget


def queue_full(name: str, waiting: int) -> QueueFull:
    return QueueFull(f"{name} has {waiting} of your jobs waiting, which is the limit max_queued_jobs")


class Line(ABC):
    def __init__(self, name: str, max_queued: int) -> None:
        self.name = name
        self.queued = 0
        self.queued_by: Counter[str] = Counter()
        self._max_queued = max_queued
        self._turn = Turns()
        self._changed = asyncio.Event()

    @property
    def busy(self) -> bool:
        return self._turn.holder is not None

    @property
    def load(self) -> int:
        return self.queued + self.busy

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @abstractmethod
    def _usable(self) -> bool:
        """Whether the worker can take a call now. If it never will, this raises."""

    def _check_room(self, owner: str) -> None:
        if (waiting := self.queued_by[owner]) >= self._max_queued:
            raise queue_full(self.name, waiting)

    def _count(self, owner: str, more: int) -> None:
        self.queued += more
        self.queued_by[owner] += more

    async def _wait(self, budget: Budget, *, for_turn: bool) -> None:
        """Until this call is first in line and there is a worker to take it."""
        if for_turn and not self.busy and not self.queued and self._usable():
            await self._turn.take(budget.owner)
            return
        limit = budget.queue_timeout_s
        since, acquired = time.monotonic(), False
        self._count(budget.owner, 1)
        try:
            async with asyncio.timeout(None if limit is None else limit - budget.queued_s):
                if for_turn:
                    await self._turn.take(budget.owner, is_overdue=budget.is_overdue)
                    acquired = True
                while not self._usable():
                    await self._changed.wait()
        except BaseException as error:
            if acquired:
                self._turn.release()
            if isinstance(error, TimeoutError):
                raise QueueTimeout(f"waited {limit:g} s for {self.name}, which is the job's queue_timeout_s") from None
            raise
        finally:
            self._count(budget.owner, -1)
            budget.queued_s += time.monotonic() - since
