"""Prepares one of Ray's worker processes to run a supervisor."""

import contextlib
import fcntl
import logging
import os
import shutil
import socket
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import psutil
import ray

from gpujobs.core.errors import DeviceUnavailable
from gpujobs_service.machine import allow_open_files

_MOST_LINES = 1000
_PREFIX = "gpujobs-"


def prepare_process() -> None:
    allow_open_files()
    # Ray sets this variable only for an actor that has reserved a GPU. NVIDIA's OpenCL heeds it too.
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Ray sets this to 1, which would leave NumPy with one core.
    if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
        os.environ.pop("OMP_NUM_THREADS", None)
    if os.environ.get("RAY_memory_monitor_refresh_ms") != "0":  # noqa: SIM112
        advice = "a job that fills the memory will cost the whole node, unless it has RAY_memory_monitor_refresh_ms=0"
        logging.getLogger("gpujobs").warning(advice)


def claim_folder(parent: Path) -> Path:
    """Make a folder that is locked until this process ends, and delete those of this host's ended processes.

    Nodes may share `parent` over NFS. So each host has a folder of its own in it, and in case two have one name, the
    locks are on files. NFS passes those to its server, whereas a lock on a folder never leaves the machine.
    """
    parent /= socket.gethostname()
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        guard = _lock(parent, fcntl.LOCK_EX)
        try:
            for other in parent.glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError):
                    os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            _lock(folder, fcntl.LOCK_EX)
        finally:
            os.close(guard)
    except OSError as error:
        raise DeviceUnavailable(f"cannot use {parent}: {error.strerror}; set GPUJOBS_DATA_DIR there") from None
    return folder


def _lock(folder: Path, how: int) -> int:
    fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, how)
    except OSError:
        os.close(fd)
        raise
    return fd


class LogBuffer(logging.Handler):
    """Buffers a node's log lines until the front end fetches them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[int, str, dict[str, Any]]] = deque(maxlen=_MOST_LINES)
        logging.getLogger("gpujobs").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record), getattr(record, "fields", {})))

    def take(self) -> list[tuple[int, str, dict[str, Any]]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]
