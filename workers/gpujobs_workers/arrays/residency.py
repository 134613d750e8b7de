"""Residency keeps arrays within their limits. The least recently used move from a device to memory, then to disk."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from gpujobs.core.dtypes import Array
from gpujobs.core.errors import DeviceBusy, OutOfMemory, StorageFull
from gpujobs.core.graph import TensorType
from gpujobs_workers.arrays import moves
from gpujobs_workers.arrays.host import HostCopy, InMemory, OnDisk, Small
from gpujobs_workers.arrays.storage import DeviceCopy, Storage
from gpujobs_workers.cancelling import in_thread
from gpujobs_workers.devices.local import LocalDevice
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.memory.buffers import Buffer, BufferPool, most_open_files, view_of
from gpujobs_workers.memory.limit import device_share

_LAZY_BYTES = 2 << 20
_OWNER = " residency"  # This owner's buffers go only to built-in workers.

K = TypeVar("K")


class _Ledger(OrderedDict[K, int]):
    """Records the size of each entry, with the least recently used first."""

    total = 0

    def enter(self, key: K, nbytes: int) -> None:
        self.strike(key)
        self[key] = nbytes
        self.total += nbytes

    def strike(self, key: K) -> None:
        self.total -= self.pop(key, 0)


class Residency:
    def __init__(self, pool: BufferPool, directory: Path, device_bytes: int | None, host_bytes: int) -> None:
        self._pool = pool
        self._directory = directory
        self._device_bytes = device_bytes
        self._host_bytes = host_bytes
        self._on_devices: defaultdict[PhysicalDevice, _Ledger[DeviceCopy]] = defaultdict(_Ledger)
        self._in_memory = _Ledger[Storage]()

    async def create(self, tensor: TensorType, values: Array, *, on_disk: bool, room: int = 0) -> Storage:
        storage = Storage(tensor)
        async with storage.moving:
            await self._rehouse(storage, max(tensor.nbytes, room), values, on_disk=on_disk)
        return storage

    def release(self, storage: Storage) -> None:
        storage.holders -= 1
        if not storage.holders:
            if storage.on_free:
                storage.on_free()
            self._in_memory.strike(storage)
            if storage.host:
                storage.host.close()
            for copy in list(storage.copies.values()):
                self.drop(copy)

    def device_ids(self, storage: Storage) -> list[str]:
        return [device.id for device in storage.copies]

    def touch(self, storage: Storage, device: LocalDevice) -> None:
        if storage in self._in_memory:
            self._in_memory.move_to_end(storage)
        if (copy := storage.copies.get(device)) and copy in self._on_devices[device.physical]:
            self._on_devices[device.physical].move_to_end(copy)

    async def on_host(self, storage: Storage) -> HostCopy:
        while storage.host is None:
            async with self._moving(storage):
                await self._fetch(storage)
        return storage.host

    async def persist(self, storage: Storage) -> OnDisk:
        """Put the array on disk and sync it, so that its values would survive a power cut."""
        async with self._moving(storage):
            await self._fetch(storage, on_disk=True)
            if not isinstance(storage.host, OnDisk):
                await self._rehouse(storage, storage.type.nbytes, on_disk=True)
            assert isinstance(storage.host, OnDisk)
            if not storage.host.is_synced:
                await _in_thread(storage.host.sync)
            return storage.host

    async def extend(
        self, storage: Storage, whole: TensorType, rows: Array, commit: Callable[[], Awaitable[None]] | None
    ) -> None:
        """Add rows. If there is a `commit`, they are synced first, and they only count once it has returned."""
        async with self._moving(storage):
            host = await self._fetch(storage)
            is_over = not isinstance(host, OnDisk) and not await self._make_host_room(rows.nbytes)
            if is_over or whole.nbytes > host.capacity:
                host = await self._rehouse(storage, whole.nbytes, on_disk=is_over)
            if isinstance(host, OnDisk):
                await _in_thread(_append_to_file, host, storage.type, rows, whole, commit is not None)
                if commit:
                    await commit()
            else:
                self._count_in_memory(storage, host, whole.nbytes)  # Other writers must see it while it is filled.
                await _in_thread(host.write, storage.type.nbytes, rows, whole)
            storage.type = whole

    async def place(self, storage: Storage, device: LocalDevice) -> None:
        """Bring the device's copy up to date, if there is room. Where there is none, jobs upload what they need."""
        async with self._moving(storage):
            nbytes, earlier = storage.type.nbytes, storage.copies.get(device)
            if earlier and earlier.nbytes >= nbytes:
                return
            host = await self._fetch(storage)
            with host.pinned():
                while True:
                    await self.make_room(device, nbytes)
                    if not (copy := self.reserve(device, nbytes)):
                        return
                    earlier = storage.copies.get(device)
                    try:
                        await self._fill(copy, host, earlier if earlier and earlier.shared else None)
                    except BaseException as error:
                        self.drop(copy)
                        if not isinstance(error, DeviceBusy | OutOfMemory):
                            raise
                        if earlier:  # The earlier copy may be what is in the way.
                            self.drop(earlier)
                        elif not await self.relieve(device):
                            return
                    else:
                        self.adopt(storage, copy)
                        return

    def place_lazily(self, storage: Storage, device: LocalDevice) -> bool:
        """Give the device a copy that its worker makes at the first read. Returns False if `place` is needed."""
        nbytes = storage.type.nbytes
        is_cheap = device.type == "cpu" or (nbytes <= _LAZY_BYTES and not device.spec.shares(nbytes))
        if is_cheap and storage.host and not storage.moving.locked() and (copy := self.reserve(device, nbytes)):
            self.adopt(storage, copy)
            return True
        return False

    def reserve(self, device: LocalDevice, nbytes: int) -> DeviceCopy | None:
        """Return an empty copy that counts against its card's limit, or None if there is no room.

        The caller has to adopt or drop the copy.
        """
        copy = DeviceCopy(device, nbytes, shared=device.spec.shares(nbytes))
        if device.type != "cpu":  # A CPU device reads the host's copy.
            if self._on_devices[device.physical].total + nbytes > self._limit(device):
                return None
            self._on_devices[device.physical].enter(copy, nbytes)
        return copy

    async def make_room(self, device: LocalDevice, nbytes: int) -> None:
        if nbytes <= self._limit(device):
            await self._evict(device.physical, self._limit(device) - nbytes)

    def adopt(self, storage: Storage, copy: DeviceCopy) -> None:
        if earlier := storage.copies.get(copy.device):
            self.drop(earlier)
        storage.copies[copy.device], copy.storage = copy, storage

    def drop(self, copy: DeviceCopy) -> None:
        self._on_devices[copy.device.physical].strike(copy)
        if copy.storage:
            del copy.storage.copies[copy.device]
            copy.storage = None
        copy.close()

    async def relieve(self, device: LocalDevice) -> bool:
        """Free an eighth of the card for a job that ran out of memory. Returns False if no array could be moved."""
        ledger = self._on_devices[device.physical]
        before = ledger.total
        await self._evict(device.physical, max(before - device.spec.total_bytes // 8, 0))
        return ledger.total < before

    def _count_in_memory(self, storage: Storage, host: HostCopy, nbytes: int) -> None:
        # Descriptors run out too, so each memfd counts for at least its share of the limit.
        least = self._host_bytes // most_open_files() if isinstance(host, InMemory) else 0
        self._in_memory.enter(storage, max(nbytes, least))

    def _limit(self, device: LocalDevice) -> int:
        return device_share(device.spec) if self._device_bytes is None else self._device_bytes

    async def _fill(self, copy: DeviceCopy, host: HostCopy, earlier: DeviceCopy | None) -> None:
        if copy.device.type != "cpu" and copy.nbytes:
            await moves.upload(copy, host.block(earlier.nbytes if earlier else 0, copy.nbytes), earlier)

    async def _evict(self, physical: PhysicalDevice, most_bytes: int) -> None:
        ledger = self._on_devices[physical]
        while ledger.total > most_bytes:
            idle = (copy for copy in ledger if copy.storage and not copy.pins and not copy.storage.moving.locked())
            if (copy := next(idle, None)) is None or (storage := copy.storage) is None:
                return
            async with self._moving(storage):
                await self._fetch(storage)
                if copy.storage:
                    self.drop(copy)

    async def _make_host_room(self, nbytes: int) -> bool:
        while self._in_memory.total + nbytes > self._host_bytes:
            idle = (storage for storage in self._in_memory if not storage.moving.locked())
            if nbytes > self._host_bytes or (storage := next(idle, None)) is None:
                return False
            async with self._moving(storage):
                if storage in self._in_memory:  # A lock that looked free may have been on its way to somebody else.
                    await self._rehouse(storage, storage.type.nbytes, on_disk=True)
        return True

    async def _fetch(self, storage: Storage, *, on_disk: bool = False) -> HostCopy:
        """Return the host's copy, and download it if need be. An array that has none is on exactly one device."""
        if storage.host:
            return storage.host
        buffer = self._pool.take(_OWNER, storage.type.nbytes)
        try:
            await self._download(storage, buffer)
            return await self._rehouse(storage, len(buffer), np.frombuffer(buffer.view, np.uint8), on_disk=on_disk)
        finally:
            buffer.release()

    async def _download(self, storage: Storage, into: Buffer) -> None:
        [copy] = storage.copies.values()
        await moves.download(copy, into)

    async def _rehouse(self, storage: Storage, room: int, values: Array | None = None, *, on_disk: bool) -> HostCopy:
        """Give the array a new host copy with this much room, from `values` or else from its old one."""
        old, nbytes = storage.host, storage.type.nbytes
        if values is None:
            assert isinstance(old, Small | InMemory)  # A file stays where it is: the database may name it.
            values = np.frombuffer(view_of(old.block(0, nbytes)), np.uint8)
        on_disk = on_disk or not await self._make_host_room(room - nbytes if old else room)
        with _storing():
            new = OnDisk.new(self._directory) if on_disk else Small() if room <= Small.capacity else InMemory(room)
        if not on_disk:
            self._count_in_memory(storage, new, room if old else nbytes)
        try:
            if isinstance(new, Small):
                new.write(0, values, storage.type)
            else:
                await _in_thread(new.write, 0, values, storage.type)
        except BaseException:
            new.close()
            if not old:
                self._in_memory.strike(storage)
            raise
        storage.host = new
        if on_disk:
            self._in_memory.strike(storage)
        if old:
            old.close()
        return new

    @contextlib.asynccontextmanager
    async def _moving(self, storage: Storage) -> AsyncIterator[None]:
        storage.holders += 1
        try:
            async with storage.moving:
                yield
        finally:
            self.release(storage)


def _append_to_file(file: OnDisk, old: TensorType, rows: Array, whole: TensorType, is_durable: bool) -> None:
    try:
        file.write(old.nbytes, rows, whole)
        if is_durable:
            file.sync()
    except OSError:
        file.cut_back(old)
        raise


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFull(f"the array could not be stored: {error.strerror}; delete some that are not needed") from None


async def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    with _storing():
        await in_thread(function, *arguments)
