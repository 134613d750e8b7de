"""Host memory that the front end shares with workers.

Each buffer is a memfd, which `/dev/shm` does not limit and which vanishes with its last holder. Its size is sealed,
so a worker cannot truncate it under the front end.
"""

import asyncio
import contextlib
import fcntl
import gc
import itertools
import mmap
import os
import resource
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from gpujobs.core.errors import QueueFull
from gpujobs_workers.memory.admission import Account, Admission

_IDLE_S = 30
_F_SEAL_FUTURE_WRITE = 0x10
_ids = itertools.count()

T = TypeVar("T")
H = TypeVar("H", bound="Handle")


def most_open_files() -> int:
    """How many arrays a process may have open. Each takes two descriptors, and connections need theirs."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8


def new_memfd(name: str) -> int:
    return os.memfd_create(f"gpujobs-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)


@contextlib.contextmanager
def making_memfd(name: str) -> Iterator[int]:
    """It stays open, unless the block raises."""
    fd = new_memfd(name)
    try:
        yield fd
    except BaseException:
        os.close(fd)
        raise


def seal_size(fd: int, *, and_writes: bool = False) -> None:
    """Writes through mappings that exist already remain possible."""
    seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals | _F_SEAL_FUTURE_WRITE if and_writes else seals)


class Handle:
    """Something that workers can be given, and are told to let go of when it is closed."""

    def __init__(self, fd: int | None) -> None:
        self.id = next(_ids)
        self.fd = fd
        self.pins = 0
        self._is_closing = False
        self.on_close: set[Callable[[int], None]] = set()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Self]:
        """Closing it is put off until the last pin is gone."""
        self.pins += 1
        try:
            yield self
        finally:
            self.unpin()

    def unpin(self) -> None:
        self.pins -= 1
        if self._is_closing:
            self.close()
        elif not self.pins:
            self._rest()

    def close(self) -> None:
        self._is_closing = True
        if self.pins:
            return
        for notify in self.on_close:
            notify(self.id)
        self.on_close.clear()
        if self._has_bytes():  # Unmapping and freeing gigabytes takes a good part of a second.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.run_in_executor, None, self._free)

    def _has_bytes(self) -> bool:
        return self.fd is not None

    def _rest(self) -> None:
        """Nothing is using it for now."""

    def _free(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


class Mapped(Handle):
    """A handle whose whole file the front end has mapped."""

    def __init__(self, fd: int, access: int = mmap.ACCESS_WRITE) -> None:
        super().__init__(fd)
        self.whole = memoryview(mmap.mmap(fd, 0, access=access))

    def _free(self) -> None:
        mapping = weakref.ref(self.whole.obj)
        del self.whole
        super()._free()
        if mapping() is not None:
            gc.collect()  # A view is caught in a cycle, through some traceback, and would hold all the memory.


class Buffer(Mapped):
    """Takes over `fd`. Whoever holds a buffer calls `release` once no thread or worker is using it."""

    def __init__(self, fd: int, pool: "BufferPool | None" = None, owner: str = "") -> None:
        seal_size(fd)
        super().__init__(fd)
        self.pool = pool
        self.owner = owner
        self.capacity = self.size = len(self.whole)
        self._is_due_back = False

    def __len__(self) -> int:
        return self.size

    @property
    def view(self) -> memoryview:
        return self.whole[: self.size]

    def release(self) -> None:
        """It goes back to its pool, or is closed, once it is not pinned."""
        if not self.pool:
            self.close()
        elif self.pins:
            self._is_due_back = True
        else:
            self.pool.give_back(self)

    def _rest(self) -> None:
        if self._is_due_back:
            self._is_due_back = False
            self.release()


class Window:
    """Bytes of a handle's file, to be read only."""

    __slots__ = ("handle", "size", "start")

    def __init__(self, handle: Handle, start: int, size: int) -> None:
        self.handle = handle
        self.start = start
        self.size = size

    def __len__(self) -> int:
        return self.size

    @property
    def view(self) -> memoryview:
        if isinstance(self.handle, Mapped):
            return self.handle.whole[self.start : self.start + self.size]
        assert self.handle.fd is not None
        return memoryview(mmap.mmap(self.handle.fd, self.start + self.size, access=mmap.ACCESS_READ))[self.start :]


Block = bytes | bytearray | Buffer | Window
"""Bytes of any size: small ones are simply copied."""


def view_of(block: Block) -> memoryview:
    return block.view if isinstance(block, (Buffer, Window)) else memoryview(block)


def part_of(block: Block, start: int, size: int) -> Block:
    if isinstance(block, Window):
        return Window(block.handle, block.start + start, size)
    return Window(block, start, size) if isinstance(block, Buffer) else block[start : start + size]


def release(block: Block) -> None:
    if isinstance(block, Buffer):
        block.release()


class BufferPool:
    """Keeps buffers for reuse, since touching new memory and pinning it cost more than filling it.

    A buffer never changes owner: the owner's kernels may still have it mapped.
    """

    def __init__(self, idle_bytes: int, admission: Admission) -> None:
        self.admission = admission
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
        try:
            with making_memfd("buffer") as fd:
                os.ftruncate(fd, capacity)
                return Buffer(fd, self if capacity <= self._limit else None, owner)
        except OSError as error:
            raise QueueFull(f"the service cannot hold {capacity:,} more bytes just now: {error.strerror}") from None

    def _remove(self, buffer: Buffer) -> None:
        self._idle.pop(buffer).cancel()
        self._room += buffer.capacity

    def _drop(self, buffer: Buffer) -> None:
        self._remove(buffer)
        buffer.close()


class ResourceScope:
    """What one request uses, to be released together."""

    __slots__ = ("_account", "_held", "_is_for_jobs", "_pool", "owner")

    def __init__(self, pool: BufferPool, owner: str, is_for_jobs: bool = True) -> None:
        self.owner = owner
        self._is_for_jobs = is_for_jobs
        self._pool = pool
        self._account: Account | None = None
        self._held: list[tuple[Callable[[Any], object], Any]] = []

    @property
    def account(self) -> Account:
        if self._account is None:
            self._account = Account(self._pool.admission, self.owner)
        return self._account

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self, size: int) -> Buffer:
        # An array on its way to being stored must not lie where a kernel has been.
        user = self.owner if self._is_for_jobs else f"{self.owner} transfers"
        return self.defer(Buffer.release, self._pool.take(user, size))

    def adopt(self, block: Block) -> Block:
        return self.defer(release, block)

    def pin(self, handle: H) -> H:
        handle.pins += 1
        return self.defer(Handle.unpin, handle)

    def defer(self, let_go: Callable[[T], object], held: T) -> T:
        self._held.append((let_go, held))
        return held

    def mark(self) -> tuple[int, int]:
        """Note what is held now, for `release_since`."""
        return len(self._held), self.account.nbytes

    def release_since(self, mark: tuple[int, int]) -> None:
        count, nbytes = mark
        entries, self._held = self._held[count:], self._held[:count]
        for let_go, held in entries:
            let_go(held)
        self.account.refund(self.account.nbytes - nbytes)

    def release(self, but: Block | None = None) -> None:
        if entries := self._held:
            self._held = []
            for let_go, held in entries:
                if held is but:
                    self._held.append((let_go, held))
                else:
                    let_go(held)
        if but is None and self._account:
            self._account.refund()


def _capacity(size: int) -> int:
    """Sizes come in sixteen classes to a doubling, which wastes at most a sixteenth."""
    step = max(1 << size.bit_length() >> 5, mmap.PAGESIZE)
    return size + -size % step or step
