"""One piece of hardware, which several devices and their workers may share. A benchmark gets it to itself."""

import asyncio
from typing import Protocol

from gpujobs_workers.ipc.messages import Proceed

_LONGEST_HOLD_S = 2.0
_LONGEST_WAIT_S = 1.0
_POLL_S = 0.002


class User(Protocol):
    @property
    def running(self) -> object: ...

    def wake(self) -> None: ...


class PhysicalDevice:
    def __init__(self) -> None:
        self.users: list[User] = []
        self._holder: User | None = None
        self._asking: set[User] = set()
        self._expiry: asyncio.TimerHandle | None = None

    def is_open_to(self, user: User) -> bool:
        return self._holder is None or self._holder is user

    async def hold(self, user: User) -> Proceed:
        """Start nobody else's work, and wait a while for what is running to end. Nobody is kept out for over 2 s."""
        loop = asyncio.get_running_loop()
        self._asking.add(user)
        try:
            while self._holder is not None:
                await asyncio.sleep(_POLL_S)
            self._holder, since = user, loop.time()
            self._expiry = loop.call_later(_LONGEST_HOLD_S, self.release, user)
            while not (alone := self._is_quiet()) and loop.time() < since + _LONGEST_WAIT_S:
                await asyncio.sleep(_POLL_S)
        finally:
            self._asking.discard(user)
        return Proceed(since + _LONGEST_HOLD_S - loop.time(), alone)

    def release(self, user: User) -> None:
        if self._holder is user and self._expiry:
            self._expiry.cancel()
            self._holder = None
            for each in self.users:
                each.wake()

    def _is_quiet(self) -> bool:
        return all(user.running is None or user in self._asking for user in self.users)
