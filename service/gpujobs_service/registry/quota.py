"""The quota limits the bytes that each key stores: arrays, programs, models, and async jobs' requests and outputs."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from gpujobs.core.errors import StorageFull


class Quota:
    def __init__(self, most_bytes: int | None) -> None:
        self.used: Counter[str] = Counter()
        self._most_bytes = most_bytes

    def check(self, owner: str, more_bytes: int) -> None:
        if self._most_bytes is not None and more_bytes > 0 and self.used[owner] + more_bytes > self._most_bytes:
            raise StorageFull(
                f"this key stores {self.used[owner]:,} bytes and would add {more_bytes:,}, but the limit "
                f"key_storage_bytes is {self._most_bytes:,}; delete arrays, programs, models or jobs"
            )

    @contextlib.contextmanager
    def reserving(self, owner: str, more_bytes: int) -> Iterator[None]:
        """Count the bytes while they are being stored. The caller adds them to `used` once they are."""
        self.check(owner, more_bytes)
        self.used[owner] += max(more_bytes, 0)
        try:
            yield
        finally:
            self.used[owner] -= max(more_bytes, 0)
