"""These locks guard ids. Several can be taken at once, without deadlock."""

import asyncio
from collections.abc import Collection

from gpujobs_service.db.database import Key


class KeyLocks:
    def __init__(self) -> None:
        self.held: set[Key] = set()
        self.released = asyncio.Event()

    def hold(self, keys: Collection[Key]) -> "_Held":
        """Return an asynchronous context in which nobody else holds any of these keys."""
        return _Held(self, keys)


class _Held:
    def __init__(self, locks: KeyLocks, keys: Collection[Key]) -> None:
        self._locks = locks
        self._keys = keys

    async def __aenter__(self) -> None:
        while not self._locks.held.isdisjoint(self._keys):
            await self._locks.released.wait()
        self._locks.held.update(self._keys)

    async def __aexit__(self, *_: object) -> None:
        self._locks.held.difference_update(self._keys)
        self._locks.released.set()
        self._locks.released.clear()
