"""These functions help to write to the data directory. They block, and belong in a thread."""

import errno
import os
import shutil
from pathlib import Path

_RESERVE_BYTES, _RESERVE_SHARE = 128 << 20, 0.05


def require_space(folder: Path, nbytes: int) -> None:
    """Refuse a write that would nearly fill the disk, since deletions and compilers need space too."""
    disk = shutil.disk_usage(folder)
    if nbytes and disk.free - nbytes < min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
