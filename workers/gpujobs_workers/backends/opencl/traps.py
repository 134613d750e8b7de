"""Traps kernels' memory faults. On a CPU device they happen in this process, and Linux reports the address."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator

_SA_SIGINFO, _SI_KERNEL = 4, 0x80


class _Information(ctypes.Structure):
    _fields_ = (("signal", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("at", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Information), ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (("call", _Handler), ("mask", ctypes.c_char * 128), ("flags", ctypes.c_int), ("back", ctypes.c_void_p))


_sigaction = ctypes.CDLL(None).sigaction
_only_once = threading.Lock()


@contextlib.contextmanager
def trapping(report: Callable[[int | None], None]) -> Iterator[None]:
    """Inside this context, a faulting thread calls `report` with the address, if any, and then blocks forever.

    Running Python in a signal handler is safe here: the thread was in a kernel, so it holds no lock.
    """

    def handle(_: int, information: "ctypes._Pointer[_Information]", __: int) -> None:
        _only_once.acquire()
        report(None if information[0].code == _SI_KERNEL else information[0].at)
        _only_once.acquire()

    ours, previous = _Action(_Handler(handle), flags=_SA_SIGINFO), _Action()
    _sigaction(signal.SIGSEGV, ctypes.byref(ours), ctypes.byref(previous))
    try:
        yield
    finally:
        _sigaction(signal.SIGSEGV, ctypes.byref(previous), None)
