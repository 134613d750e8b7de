"""The bytes that requests hold in memory, kept within a limit."""

import asyncio

from gpujobs._errors import QueueFull


class Admission:
    """A request is charged as its bytes come, so all could be stuck half-way. Hence one at a time may overdraw."""

    def __init__(self, most_bytes: int, patience_s: float) -> None:
        self.used_bytes = 0
        self._most_bytes = most_bytes
        self._patience_s = patience_s
        self._overdrawn: object = None
        self._freed = asyncio.Event()

    async def wait_for_room(self, request: object, nbytes: int) -> None:
        if self._fits(nbytes):
            return
        try:
            async with asyncio.timeout(self._patience_s):
                while not self._fits(nbytes) and self._overdrawn not in (None, request):
                    await self._freed.wait()
        except TimeoutError:
            held = f"other requests have held {self.used_bytes:,} bytes for {self._patience_s:g} s"
            raise QueueFull(f"{held}, and the limit request_memory_bytes is {self._most_bytes:,}") from None
        if not self._fits(nbytes):
            self._overdrawn = request

    def is_overdrawn_by(self, request: object) -> bool:
        return self._overdrawn is request

    def leave(self, request: object, nbytes: int) -> None:
        self.used_bytes -= nbytes
        if self.is_overdrawn_by(request):
            self._overdrawn = None
        self._freed.set()
        self._freed = asyncio.Event()

    def _fits(self, nbytes: int) -> bool:
        return self.used_bytes + nbytes <= self._most_bytes
