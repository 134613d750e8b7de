"""What a worker, its drivers and its kernels print.

Their standard output and error are one memfd of a fixed size, so printing never blocks and never grows. Both
processes share its file position, which says how much there is to read.
"""

import os

from gpujobs_workers.buffers import new_memfd, seal_size

CAPACITY = 64 * 1024


def new_transcript() -> int:
    fd = new_memfd("transcript")
    os.ftruncate(fd, CAPACITY)
    seal_size(fd)
    return fd


def take_transcript(fd: int) -> str:
    """What was printed since the last call."""
    if not (size := os.lseek(fd, 0, os.SEEK_CUR)):
        return ""
    os.lseek(fd, 0, os.SEEK_SET)
    return str(os.pread(fd, min(size, CAPACITY), 0), "utf-8", "replace")
