"""Memory between guard pages, so that a CPU kernel's out-of-bounds access faults instead of hitting a neighbour."""

import ctypes
import mmap
import os

VOID_BYTES = 64 << 20

_PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, -1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def isolated_memory(nbytes: int) -> memoryview:
    """Map writable memory between guard pages. It is unmapped when its last view is released."""
    try:
        whole = mmap.mmap(-1, VOID_BYTES + nbytes + VOID_BYTES, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(whole))
    _protect(start, len(whole), _PROT_NONE)
    set_writable(start + VOID_BYTES, nbytes, True)
    return memoryview(whole)[VOID_BYTES : VOID_BYTES + nbytes]


def isolated_file(fd: int) -> memoryview:
    """Map a whole file read-only, between guard pages."""
    view = isolated_memory(os.fstat(fd).st_size)
    start = ctypes.addressof(ctypes.c_char.from_buffer(view))
    if _libc.mmap(start, len(view), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "an array could not be mapped")
    return view.toreadonly()


def set_writable(address: int, nbytes: int, is_writable: bool) -> None:
    _protect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE * is_writable)


def _protect(address: int, nbytes: int, protection: int) -> None:
    if _libc.mprotect(address, nbytes, protection):
        raise MemoryError
