"""A lock that goes round the owners, so that one with a thousand jobs waiting does not keep another out."""

import asyncio
import contextlib
from collections import deque


class Turns:
    def __init__(self) -> None:
        self.holder: str | None = None
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def take(self, owner: str, *, is_overdue: bool = False) -> None:
        """One that `is_overdue` goes ahead of its owner's others."""
        if self.holder is None:
            self.holder = owner
            return
        turn = asyncio.get_running_loop().create_future()
        line = self._waiting.setdefault(owner, deque())
        line.insert(0 if is_overdue else len(line), turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                with contextlib.suppress(ValueError):
                    line.remove(turn)
            else:  # It had just come.
                self.release()
            raise

    def release(self) -> None:
        if self.holder in self._waiting:  # To the back.
            self._waiting[self.holder] = self._waiting.pop(self.holder)
        self.holder = None
        while self._waiting:
            owner, line = next(iter(self._waiting.items()))
            if not line:
                del self._waiting[owner]
            elif not (turn := line.popleft()).cancelled():
                self.holder = owner
                turn.set_result(None)
                return
