"""Workers are handed files in the data directory through these read-only handles."""

import contextlib
import os
from pathlib import Path

from gpujobs.core.errors import DataLost, StorageFull
from gpujobs_workers.memory.buffers import Handle


class File(Handle):
    """A file that is deleted when its handle is closed. One that `is_link` belongs to an async job, and stays."""

    def __init__(self, path: Path, *, is_link: bool = False) -> None:
        super().__init__(None)
        self.path = path
        self.label = ""
        """What an error calls its contents, such as "the array 'x'"."""
        self._is_link = is_link

    def open(self, nbytes: int) -> int:
        """Open the file to read its first `nbytes`. The file stays open for as long as the caller has it pinned."""
        try:
            if self.fd is None:
                self.fd = os.open(self.path, os.O_RDONLY)
            size = os.lseek(self.fd, 0, os.SEEK_END)
        except FileNotFoundError:
            raise self._lost("is missing") from None
        except OSError as error:
            raise StorageFull(f"a file in the data directory cannot be opened: {error.strerror}") from None
        if size < nbytes:
            raise self._lost(f"is cut short, at {size:,} of {nbytes:,} bytes")
        return self.fd

    def link(self, path: Path) -> None:
        """Give the file another name, which outlasts this handle. This blocks."""
        try:
            path.hardlink_to(self.path)
        except FileNotFoundError:
            raise self._lost("is missing") from None

    def _lost(self, fault: str) -> DataLost:
        name = self.label or "what was stored"
        place = f"{self.path.parent.name}/{self.path.name}"
        return DataLost(f"{name} is lost: {place} in the data directory {fault}; restore that file, or delete this")

    def _has_bytes(self) -> bool:
        return True

    def _rest(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def _free(self) -> None:
        self._rest()
        if not self._is_link:
            with contextlib.suppress(OSError):  # What is left over goes at the next start.
                self.path.unlink()
