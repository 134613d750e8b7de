"""What a worker, its drivers and its kernels print.

Their standard output and error are one memfd of a fixed size, so printing never blocks and never grows. Both
processes share its file position, which says how much there is to read.
"""

import ctypes
import os
import sys

from gpujobs_workers.buffers import new_memfd, seal_size

LONGEST = 64 * 1024
_CAPACITY = 32 << 20  # A write that would cross the end is lost whole, and drivers write megabytes at once.
_CUT = "\n[the rest was cut]\n"

_libc = ctypes.CDLL(None)


def new_transcript() -> int:
    fd = new_memfd("transcript")
    os.ftruncate(fd, _CAPACITY)
    seal_size(fd)
    return fd


def take_transcript(fd: int) -> str:
    """The start of what was printed since the last call."""
    if not (size := os.lseek(fd, 0, os.SEEK_CUR)):
        return ""
    os.lseek(fd, 0, os.SEEK_SET)
    text = str(os.pread(fd, min(size, LONGEST), 0), "utf-8", "replace")
    return text if size <= LONGEST else text[: -len(_CUT)] + _CUT


def take_own_transcript() -> str:
    _libc.fflush(None)
    return take_transcript(sys.stdout.fileno())
