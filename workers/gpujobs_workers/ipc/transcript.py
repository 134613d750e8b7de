"""What a worker, its drivers and its kernels print.

Their standard output and error are one memfd of a fixed size, so printing never blocks and never grows. Both
processes share its file position, which says how much there is to read. Its last bytes say which step's kernel is
running, for when the worker does not live to tell.
"""

import ctypes
import os
import struct
import sys

from gpujobs_workers.memory.buffers import making_memfd, seal_size

LONGEST = 64 * 1024
_CAPACITY = 32 << 20  # A write that would cross the end is lost whole, and drivers write megabytes at once.
_STEP = struct.Struct("<I?")  # One more than its index, or 0; and whether it is loading a model.
_CUT = "\n[the rest was cut]\n"

_libc = ctypes.CDLL(None)


def new_transcript() -> int:
    with making_memfd("transcript") as fd:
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


def note_step(index: int | None, *, is_loading: bool = False) -> None:
    os.pwrite(sys.stdout.fileno(), _STEP.pack(0 if index is None else index + 1, is_loading), _CAPACITY - _STEP.size)


def noted_step(fd: int) -> tuple[int | None, bool]:
    if os.lseek(fd, 0, os.SEEK_CUR) > _CAPACITY - _STEP.size:
        return None, False
    noted, is_loading = _STEP.unpack(os.pread(fd, _STEP.size, _CAPACITY - _STEP.size))
    return noted - 1 if noted else None, is_loading
