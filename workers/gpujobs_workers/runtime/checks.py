"""Checks that the device makes of a job's values, such as of indices. Their outcomes are read as late as is safe."""

from typing import Any, Generic

from gpujobs.core.errors import RunFailed
from gpujobs_kernels.instructions import Refuse
from gpujobs_workers.runtime.primitives import Memory, Primitives

_MOST_PENDING = 32
"""A loop that checks something in each pass runs no more than this many in vain."""


class PendingChecks(Generic[Memory]):
    def __init__(self, engine: Primitives[Memory, Any]) -> None:
        self._engine = engine
        self._flags = engine.pinned(_MOST_PENDING)
        self._pending: list[Refuse] = []

    def add(self, refuse: Refuse, flag: Memory) -> None:
        self._engine.download(flag, self._flags[len(self._pending) :][:1])
        self._pending.append(refuse)
        if not refuse.can_wait or len(self._pending) == _MOST_PENDING:
            self.settle()

    def settle(self) -> None:
        """Wait for the checks, and raise the error of the first that failed."""
        if self._pending:
            pending, self._pending = self._pending, []
            self._engine.wait()
            for refuse, has_failed in zip(pending, self._flags, strict=False):
                if has_failed:
                    raise RunFailed(refuse.reason, step=refuse.step)

    def clear(self) -> None:
        self._pending = []
