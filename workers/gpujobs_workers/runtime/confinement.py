"""The walls around users' code. On a CPU device a kernel is native code, and any compiler prints what it includes.

The order matters: Landlock before any thread exists; then the device's context, since CUDA opens a socket as it
starts; then seccomp, on all threads at once.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import landlock

_PR_SET_PDEATHSIG = 1
_F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 15, 0x8901, 0x8902
_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR = 0x40086602, 0x401C5820
_CAPABILITY_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_LARGEST_FILE_BYTES = 1 << 30

_SYSTEM = (
    "bin", "lib*", "usr/bin", "usr/lib*", "usr/include", "usr/local/lib*", "usr/local/cuda*", "usr/local/nvidia",
    "usr/share/pocl", "opt/rocm*", "opt/intel", "opt/cuda", "etc/ld.so.*", "etc/OpenCL", "etc/alternatives", "sys",
    "proc/cpuinfo", "proc/meminfo", "proc/stat", "proc/devices", "proc/modules", "proc/driver", "proc/sys/vm",
    "proc/self", "dev/urandom",
)  # fmt: skip
_DEVICES = ("dev/null", "dev/zero", "dev/nvidia*", "dev/dri", "dev/kfd", "dev/dxg", "proc/self/task")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")
_PACKAGES = ("gpujobs", "gpujobs_kernels", "gpujobs_workers")

_REFUSED = (
    # Connections, by any route.
    "socket", "socketpair", "connect", "bind", "listen", "io_uring_setup",
    # Other processes.
    "tkill", "pidfd_open", "pidfd_getfd", "pidfd_send_signal", "ptrace", "process_vm_readv", "process_vm_writev",
    "process_madvise", "setpriority", "ioprio_set", "kcmp",
    # Leaving the process group that the front end kills.
    "setsid", "setpgid",
    # Changes to files that Landlock does not govern.
    "chown", "lchown", "fchown", "fchownat", "setxattr", "lsetxattr", "removexattr", "lremovexattr",
    "fsetxattr", "fremovexattr", "chmod", "fchmod", "fchmodat", "utime", "utimes", "futimesat", "utimensat", "truncate",
    # Shared memory that would outlive the service.
    "shmget", "shmat", "msgget", "semget", "mq_open",
    # Other programs' queues and semaphores, which have numbers that can be guessed.
    "shmctl", "msgsnd", "msgrcv", "msgctl", "semop", "semtimedop", "semctl", "mq_unlink",
    # The machine itself, should the service run as root.
    "mount", "umount2", "pivot_root", "chroot", "setns", "unshare", "open_by_handle_at", "bpf", "perf_event_open",
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot", "swapon", "swapoff",
    "settimeofday", "clock_settime", "sethostname", "iopl", "ioperm", "keyctl", "add_key", "request_key",
)  # fmt: skip
_SIGNALLING = ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_ON_ITSELF_ONLY = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
_NEWER_CALLS = range(451, 512)
"""Since Linux 6.5, and so perhaps unknown to libseccomp. Some change files, and libc does without them all."""


def end_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash should be reported at once, and leave nothing.


class Confinement:
    """Creating it closes off the files. A protection that the host lacks is left out of `protections`."""

    def __init__(self, readable: Iterable[str]) -> None:
        self.protections: list[str] = []
        self._seccomp: Any = None
        with contextlib.suppress(RuntimeError, OSError):
            import pyseccomp  # It finds libseccomp by running ldconfig, which is about to become impossible.

            self._seccomp = pyseccomp
        _lower_standing()
        with contextlib.suppress(landlock.LandlockError):
            _restrict_files(map(Path, readable))
            self.protections.append("landlock")

    def restrict_calls(self) -> None:
        if (seccomp := self._seccomp) is None:
            return
        refuse = seccomp.ERRNO(errno.EPERM)
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)
        for call in _REFUSED:
            rules.add_rule(refuse, call)
        for call in _SIGNALLING:
            rules.add_rule(refuse, call, seccomp.Arg(0, seccomp.NE, os.getpid()))
        for call in _ON_ITSELF_ONLY:
            rules.add_rule(refuse, call, seccomp.Arg(0, seccomp.NE, 0))
        for number in _NEWER_CALLS:
            rules.add_rule(seccomp.ERRNO(errno.ENOSYS), number)
        for call, position, value in (
            ("prctl", 0, _PR_SET_PDEATHSIG),
            # The owner of a descriptor is sent signals about it.
            ("fcntl", 1, fcntl.F_SETOWN),
            ("fcntl", 1, _F_SETOWN_EX),
            ("ioctl", 1, _FIOSETOWN),
            ("ioctl", 1, _SIOCSPGRP),
            # These need no more than a file that is open for reading.
            ("ioctl", 1, _FS_IOC_SETFLAGS),
            ("ioctl", 1, _FS_IOC_FSSETXATTR),
        ):
            rules.add_rule(refuse, call, seccomp.Arg(position, seccomp.MASKED_EQ, 0xFFFFFFFF, value))
        with contextlib.suppress(OSError):
            rules.load()
            self.protections.append("seccomp")


def available_protections() -> list[str]:
    """Found by confining a fork of this process, which must not have loaded a driver yet."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            confinement = Confinement(())
            confinement.restrict_calls()
            os.write(writing, " ".join(confinement.protections).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    with os.fdopen(reading) as found:
        return found.read().split()


def _lower_standing() -> None:
    """First in line should memory run out, no large files, and of root's powers only reading its own installation."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE_BYTES, _LARGEST_FILE_BYTES))
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    kept = sets[0] & _CAP_DAC_OVERRIDE
    libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept))


def _restrict_files(readable: Iterable[Path]) -> None:
    access, root = landlock.FSAccess, Path("/")
    ruleset = landlock.Ruleset()
    ruleset.allow(root, rules=access.READ_DIR)  # PoCL lists `/`, and Python the folders that it imports from.
    ruleset.allow(Path.cwd(), rules=access.all() & ~(access.MAKE_CHAR | access.MAKE_BLOCK))
    for path in (*_glob(_SYSTEM), *_python(), *_search_paths(), *readable):
        if path.exists():
            ruleset.allow(path, rules=access.READ_FILE | access.EXECUTE)
    ruleset.allow(*_glob(_DEVICES), rules=access.all_file() & ~access.EXECUTE)
    ruleset.apply()


def _glob(patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path("/").glob(pattern) if path.exists()]


def _search_paths() -> list[Path]:
    entries = (entry for name in _SEARCH_PATHS for entry in os.environ.get(name, "").split(os.pathsep))
    return [Path(entry) for entry in entries if entry.startswith("/")]


def _python() -> Iterator[Path]:
    """Python's libraries and this project's packages, but not a checkout around them, which may hold anything."""
    for prefix in (sys.prefix, sys.base_prefix):
        yield from Path(prefix).glob("lib*")
        yield Path(prefix, "bin")
    yield from (entry for entry in map(Path, sys.path) if any(entry.glob("*.dist-info")))
    for package in _PACKAGES:
        if spec := find_spec(package):
            yield from map(Path, spec.submodule_search_locations or ())
