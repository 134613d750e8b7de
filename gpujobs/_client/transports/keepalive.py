"""The test of whether an idle connection can carry another request."""

import os
import select
import time

_LONGEST_IDLE_S = 30  # The service waits longer than this before it hangs up.


class KeepAlive:
    """Watches one connection while it is idle.

    A request that fails is never sent again, so a connection that has gone stale must be found before it is used.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._idle_since = time.monotonic()
        self._poll = select.poll() if hasattr(select, "poll") else None  # Windows has only select().
        if self._poll:
            self._poll.register(descriptor, select.POLLIN)

    def mark_idle(self) -> None:
        self._idle_since = time.monotonic()

    def is_inherited(self) -> bool:
        """Whether a parent process opened the connection. If both used it, each could take the other's response."""
        return self._pid != os.getpid()

    def is_fresh(self) -> bool:
        if self.is_inherited() or time.monotonic() - self._idle_since > _LONGEST_IDLE_S:
            return False
        # An idle connection is readable only when the other side has hung up, or is about to.
        return not (self._poll.poll(0) if self._poll else select.select([self._descriptor], [], [], 0)[0])
