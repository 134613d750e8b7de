"""The limits on a call. A compiler or a kernel cannot be asked to stop, so the front end kills its worker."""

import asyncio
import contextlib

import psutil

from gpujobs._errors import BuildFailed, Phase, Timeout
from gpujobs_workers.policy import Budget
from gpujobs_workers.process import Worker

_POLL_S = 0.02


def limit_time(worker: Worker, budget: Budget, phase: Phase | None) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(budget.timeout_s - budget.worked_s, _overdue, worker, budget, phase)


async def limit_compiler(worker: Worker, most_bytes: int) -> None:
    """A resource limit would not do: drivers reserve address space by the terabyte, and crash when refused more."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(worker.pid)
        ceiling = _private_bytes(process) + most_bytes
        while _private_bytes(process) <= ceiling:
            await asyncio.sleep(_POLL_S)
        reason = f"the compiler took more than {most_bytes:,} bytes, the limit build_memory_bytes"
        worker.kill(BuildFailed(f"{reason}; look for a macro, template or array that grows", phase="build"))


def _private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def _overdue(worker: Worker, budget: Budget, phase: Phase | None) -> None:
    reason = f"no result after {budget.timeout_s:g} s, so the worker was stopped; a job sets that limit with timeout_s"
    worker.kill(Timeout(reason, phase=phase))
