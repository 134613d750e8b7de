"""What a worker, its drivers and its kernels print.

Their standard output and error are one memfd of a fixed size, so printing never blocks and never grows. Both
processes share its file position, which says how much there is to read. Its last page says which call the worker
has started, and which step's kernel is running, in case the worker does not live to tell.
"""

import ctypes
import functools
import mmap
import os
import struct
import sys
from typing import NamedTuple

from gpujobs_workers.memory.buffers import making_memfd, seal_size

LONGEST = 64 * 1024
_CAPACITY = 32 << 20  # A write that would cross the end is lost whole, and drivers write megabytes at once.
_NOTES_AT = _CAPACITY - mmap.ALLOCATIONGRANULARITY
_NOTES = struct.Struct("<3q")
_CUT = "\n[the rest was cut]\n"

_libc = ctypes.CDLL(None)


def new_transcript() -> int:
    with making_memfd("transcript") as fd:
        os.ftruncate(fd, _CAPACITY)
        seal_size(fd)
    return fd


def take_transcript(fd: int) -> str:
    """Return what was printed since the last call, truncated to `LONGEST` bytes."""
    if not (size := os.lseek(fd, 0, os.SEEK_CUR)):
        return ""
    os.lseek(fd, 0, os.SEEK_SET)
    text = str(os.pread(fd, min(size, LONGEST), 0), "utf-8", "replace")
    return text if size <= LONGEST else text[: -len(_CUT)] + _CUT


def take_own_transcript() -> str:
    _libc.fflush(None)
    return take_transcript(sys.stdout.fileno())


class Progress(NamedTuple):
    """How far a worker had come. A confined worker can write anything here, but only its owner's jobs depend on it."""

    call: int
    """The number of the last call that the worker started outside a group, or 0."""
    step: int | None
    is_loading: bool
    """Whether that step was loading its model."""


def read_progress(fd: int) -> Progress:
    call, step, is_loading = _NOTES.unpack(os.pread(fd, _NOTES.size, _NOTES_AT))
    is_overwritten = os.lseek(fd, 0, os.SEEK_CUR) > _NOTES_AT
    return Progress(call, step - 1 if step > 0 and not is_overwritten else None, bool(is_loading))


def note_call(number: int) -> None:
    _own_notes()[0] = number


def note_step(index: int | None, *, is_loading: bool = False) -> None:
    notes = _own_notes()
    notes[1] = 0 if index is None else index + 1
    notes[2] = is_loading


@functools.cache
def _own_notes() -> memoryview:
    return memoryview(mmap.mmap(sys.stdout.fileno(), _NOTES.size, offset=_NOTES_AT)).cast("q")
