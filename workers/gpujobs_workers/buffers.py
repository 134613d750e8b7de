"""Host memory that the front end shares with workers.

Each buffer is a memfd, which `/dev/shm` does not limit and which vanishes with its last holder. Its size is sealed,
so a worker cannot truncate it under the front end.
"""

import asyncio
import fcntl
import gc
import itertools
import mmap
import os
import weakref
from collections.abc import Callable

from gpujobs._errors import QueueFull

_IDLE_S = 30
_ids = itertools.count()


def new_memfd(name: str) -> int:
    return os.memfd_create(f"gpujobs-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)


def seal_size(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)


class Buffer:
    """Takes over `fd`. Whoever holds a buffer calls `release` once no thread or worker is using it."""

    def __init__(self, fd: int, pool: "BufferPool | None" = None, owner: str = "") -> None:
        self.id = next(_ids)
        self.fd = fd
        self.pool = pool
        self.owner = owner
        self.on_close: set[Callable[[int], None]] = set()
        seal_size(fd)
        self._whole = memoryview(mmap.mmap(fd, 0))
        self.capacity = self.size = len(self._whole)

    def __len__(self) -> int:
        return self.size

    @property
    def view(self) -> memoryview:
        return self._whole[: self.size]

    def release(self) -> None:
        if self.pool:
            self.pool.give_back(self)
        else:
            self.close()

    def close(self) -> None:
        for notify in self.on_close:
            notify(self.id)
        self.on_close.clear()
        # Unmapping and freeing gigabytes takes a good part of a second.
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.run_in_executor, None, self._free)

    def _free(self) -> None:
        mapping = weakref.ref(self._whole.obj)
        del self._whole
        os.close(self.fd)
        if mapping() is not None:
            gc.collect()  # A view is caught in a cycle, through some traceback, and would hold all the memory.


Block = bytes | bytearray | Buffer
"""Bytes of any size: small ones are simply copied."""


def view_of(block: Block) -> memoryview:
    return block.view if isinstance(block, Buffer) else memoryview(block)


def release(block: Block) -> None:
    if isinstance(block, Buffer):
        block.release()


class BufferPool:
    """Keeps buffers for reuse, since touching new memory and pinning it cost more than filling it.

    A buffer never changes owner: the owner's kernels may still have it mapped.
    """

    def __init__(self, idle_bytes: int) -> None:
        self._room = self._limit = idle_bytes
        self._idle: dict[Buffer, asyncio.TimerHandle] = {}

    def take(self, owner: str, size: int) -> Buffer:
        capacity = _capacity(size)
        fitting = (each for each in reversed(self._idle) if each.capacity == capacity and each.owner == owner)
        if (buffer := next(fitting, None)) is not None:
            self._remove(buffer)
        else:
            buffer = self._create(owner, capacity)
        buffer.size = size
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self._idle[buffer] = asyncio.get_running_loop().call_later(_IDLE_S, self._drop, buffer)
        self._room -= buffer.capacity
        while self._room < 0 or len(self._idle) > 256:
            self._drop(next(iter(self._idle)))

    def _create(self, owner: str, capacity: int) -> Buffer:
        fd = None
        try:
            fd = new_memfd("buffer")
            os.ftruncate(fd, capacity)
            return Buffer(fd, self if capacity <= self._limit else None, owner)
        except OSError as error:
            if fd is not None:
                os.close(fd)
            raise QueueFull(f"the service cannot hold {capacity:,} more bytes just now: {error.strerror}") from None

    def _remove(self, buffer: Buffer) -> None:
        self._idle.pop(buffer).cancel()
        self._room += buffer.capacity

    def _drop(self, buffer: Buffer) -> None:
        self._remove(buffer)
        buffer.close()


def _capacity(size: int) -> int:
    """Sizes come in sixteen classes to a doubling, which wastes at most a sixteenth."""
    step = max(1 << size.bit_length() >> 5, mmap.PAGESIZE)
    return size + -size % step
