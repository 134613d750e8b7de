"""Whether users' code can run on a device, found out by a confined worker that is started for that alone."""

import asyncio
import math
import time

from gpujobs.core.errors import Error
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import KernelRan, TryKernel
from gpujobs_workers.process.start import call_once, start_worker
from gpujobs_workers.process.worker import Worker
from gpujobs_workers.scheduling.policy import Policy


class ConfinedTrial:
    """A trial takes a process and a context, so a success is remembered, and a failure is for `health_interval_s`."""

    def __init__(self, device: DeviceSpec, policy: Policy, physical: PhysicalDevice) -> None:
        self._device = device
        self._policy = policy
        self._worker: Worker | None = None
        self._latest: asyncio.Task[str | None] | None = None
        self._expires_at = math.inf
        physical.users.append(self)

    @property
    def running(self) -> object:
        """A trial is work, which would disturb a benchmark."""
        return self._worker

    def wake(self) -> None:
        pass

    async def failure(self) -> str | None:
        """Return why users' code cannot run, or None if it can. Callers that come together share one trial."""
        if self._latest is None or (self._latest.done() and time.monotonic() >= self._expires_at):
            self._latest = asyncio.create_task(self._run())
        return await asyncio.shield(self._latest)

    def forget(self) -> None:
        self._expires_at = 0

    async def close(self) -> None:
        if worker := self._worker:
            worker.kill(None)
            await worker.exited

    async def _run(self) -> str | None:
        self._expires_at = math.inf
        try:
            self._worker, starting = start_worker(
                "user", self._device, self._policy, expects_models=not self._device.languages
            )
            if failure := await starting:
                raise failure
            await call_once(self._worker, TryKernel(), KernelRan, self._policy.start_timeout_s)
        except Error as error:
            self._expires_at = time.monotonic() + self._policy.health_interval_s
            return error.reason
        finally:
            await self.close()
            self._worker = None
        return None
