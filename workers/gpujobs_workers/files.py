"""Files in the data directory that workers are handed, read-only."""

import contextlib
import os
from pathlib import Path

from gpujobs._errors import StorageFull
from gpujobs_workers.buffers import Handle


class File(Handle):
    """Closing it deletes it, unless it `is_link`: another name for a file, which belongs to an async job."""

    def __init__(self, path: Path, *, is_link: bool = False) -> None:
        super().__init__(None)
        self.path = path
        self._is_link = is_link

    def open(self) -> int:
        """The caller has it pinned, and it stays open for that long."""
        if self.fd is None:
            try:
                self.fd = os.open(self.path, os.O_RDONLY)
            except OSError as error:
                raise StorageFull(f"a file in the data directory cannot be opened: {error.strerror}") from None
        return self.fd

    def _rest(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _free(self) -> None:
        self._rest()
        if not self._is_link:
            with contextlib.suppress(OSError):  # What is left over goes at the next start.
                self.path.unlink()
