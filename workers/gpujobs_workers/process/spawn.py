"""Starting a worker's process: with little of the service's environment, and unable to outlive it."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpujobs.core.records import Role

# A worker inherits only what drivers and interpreters read: the rest of the environment may hold secrets.
_INHERITED = (
    "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONHOME", "CONDA_PREFIX",
    "CUDA_", "NVIDIA_", "OCL_ICD_", "OPENCL_", "POCL_", "RUSTICL_", "ROCR_", "ZE_", "OMP_", "OPENBLAS_", "MKL_",
)  # fmt: skip
_SECRET = ("KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL")


@dataclass(frozen=True)
class Site:
    """Where workers may work."""

    scratch: Path
    readable: Sequence[Path] = ()
    """What a confined worker may read besides the system's and Python's libraries."""


def spawn(role: Role, site: Site, folder: str, channel: int, transcript: int) -> subprocess.Popen[bytes]:
    start = {"role": role, "parent": os.getpid(), "channel": channel, "readable": list(map(str, site.readable))}
    environment = {name: value for name, value in os.environ.items() if _is_inherited(name)}
    environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), folder)
    environment["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime's is on by default.
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-Wignore", "-Xutf8", "-m", "gpujobs_workers.runtime", json.dumps(start)],
        stdin=subprocess.DEVNULL,
        stdout=transcript,
        stderr=transcript,
        pass_fds=[channel],
        cwd=folder,
        env=environment,
        start_new_session=True,
    )


class Tether:
    """Ends a worker's whole process group when the worker or the service dies. What a worker starts would not notice.

    The service holds both ends of a pipe, and has Linux send the group SIGKILL as soon as either is closed.
    """

    def __init__(self) -> None:
        self._fds = list(os.pipe())

    def tie(self, pid: int) -> None:
        for end in self._fds:
            fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        with contextlib.suppress(OSError):  # Without it, the next job's deadline has the same effect.
            self._fds.append(os.pidfd_open(pid))
            asyncio.get_running_loop().add_reader(self._fds[-1], self.cut)

    def cut(self) -> None:
        while self._fds:
            asyncio.get_running_loop().remove_reader(self._fds[-1])
            os.close(self._fds.pop())


def _is_inherited(name: str) -> bool:
    return name.startswith(_INHERITED) and not any(word in name for word in _SECRET)  # NVIDIA_API_KEY, say.
