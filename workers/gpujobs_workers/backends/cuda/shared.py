"""Device memory that outlives processes. It is a descriptor, which the front end holds and any worker can map."""

import contextlib
import weakref
from typing import Any

from cuda.bindings import driver

from gpujobs_workers.runtime.cuda_driver import checked

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_VOID_BYTES = 256 << 20
"""This much stays unmapped on each side, so that an out-of-bounds access faults instead of hitting a neighbour."""


def is_supported(ordinal: int) -> bool:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    return bool(checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(ordinal)))))


class SharedMemory:
    """A shareable allocation. A new one is writable until it is exported, and an imported one is always read-only."""

    def __init__(self, ordinal: int, nbytes: int, fd: int | None = None) -> None:
        self._ordinal = ordinal
        wanted = driver.CUmemAllocationProp()
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = _DESCRIPTOR
        self._locate(wanted)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = self._size = nbytes + -nbytes % checked(driver.cuMemGetAllocationGranularity(wanted, minimum))

        undo = contextlib.ExitStack()
        weakref.finalize(self, undo.close)
        self._handle = checked(
            driver.cuMemCreate(size, wanted, 0)
            if fd is None
            else driver.cuMemImportFromShareableHandle(fd, _DESCRIPTOR)
        )
        undo.callback(driver.cuMemRelease, self._handle)
        reserved = checked(driver.cuMemAddressReserve(_VOID_BYTES + size + _VOID_BYTES, 0, 0, 0))
        undo.callback(driver.cuMemAddressFree, reserved, _VOID_BYTES + size + _VOID_BYTES)
        self.ptr = int(reserved) + _VOID_BYTES
        checked(driver.cuMemMap(self.ptr, size, 0, self._handle, 0))
        undo.callback(driver.cuMemUnmap, self.ptr, size)
        self._allow(_READ_WRITE if fd is None else _READ)

    def export(self) -> int:
        self._allow(_READ)
        return int(checked(driver.cuMemExportToShareableHandle(self._handle, _DESCRIPTOR, 0)))

    def _allow(self, flags: Any) -> None:
        access = driver.CUmemAccessDesc()
        access.flags = flags
        self._locate(access)
        checked(driver.cuMemSetAccess(self.ptr, self._size, [access], 1))
        self.is_read_only: bool = flags == _READ

    def _locate(self, description: Any) -> None:
        description.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        description.location.id = self._ordinal
