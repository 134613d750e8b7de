"""From a new process to a worker that is ready, and the spare that has been through that already."""

import asyncio
import contextlib
from typing import NamedTuple

from gpujobs.core.errors import DeviceUnavailable, Error
from gpujobs.core.records import CONFINED_ROLES, Role
from gpujobs.core.sanitizers import COMPUTE_SANITIZER
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Failed, Open, Opened, R, Request
from gpujobs_workers.process.worker import Worker, WorkerExit
from gpujobs_workers.scheduling.policy import Policy


class StartingWorker(NamedTuple):
    worker: Worker
    failure: asyncio.Task[Error | None]
    """Done once the worker is ready, or has been killed for that reason."""


def start_worker(
    role: Role, device: DeviceSpec | None, policy: Policy, begun: Worker | None = None, *, expects_models: bool = False
) -> StartingWorker:
    is_sanitizing = role == "user" and device and device.properties.get("sanitizer") == COMPUTE_SANITIZER
    sanitized_card = device.uuid if device and is_sanitizing else None
    try:
        worker = begun if begun and begun.alive else Worker(role, policy.site, sanitized_card)
    except OSError as error:
        raise DeviceUnavailable(f"no worker could be started: {error}") from None

    async def open_device() -> Error | None:
        try:
            kernel_cache = None if role in CONFINED_ROLES else (str(policy.kernel_folder), policy.kernel_cache_bytes)
            request = Open(device, kernel_cache, expects_models)
            worker.protections = (await call_once(worker, request, Opened, policy.start_timeout_s)).protections
        except Error as error:
            return error
        return None

    return StartingWorker(worker, asyncio.create_task(open_device()))


async def call_once(worker: Worker, request: Request, expected: type[R], timeout_s: float) -> R:
    """A call to a worker that has no lane yet. If that fails in any way, the worker is killed."""
    late = DeviceUnavailable(f"the worker did not start within {timeout_s:g} s")
    deadline = asyncio.get_running_loop().call_later(timeout_s, worker.kill, late)
    try:
        result = await worker.ask(request)
    except WorkerExit as end:
        raise DeviceUnavailable(f"{end}{end.last_words}") from None
    finally:
        deadline.cancel()
    if isinstance(result, expected):
        return result
    worker.kill(None)
    raise DeviceUnavailable(result.reason if isinstance(result, Failed) else "the worker's reply made no sense")


class Spare:
    """A device's next confined worker. It has no owner until it is taken, and it is never given back."""

    def __init__(self, device: DeviceSpec, policy: Policy, physical: PhysicalDevice) -> None:
        self._device = device
        self._policy = policy
        self._next: StartingWorker | None = None
        self._expects_models = not device.languages  # Where kernels run too, that waits for the first model.
        self._takers: set[object] = set()
        physical.users.append(self)

    @property
    def ready(self) -> Worker | None:
        return self._next.worker if self._next and self._next.failure.done() and self._next.worker.alive else None

    @property
    def running(self) -> object:
        """Starting up is work, which would disturb a benchmark."""
        return Open if self._next and not self._next.failure.done() else None

    def wake(self) -> None:
        pass

    def expect(self, taker: object) -> None:
        self._takers.add(taker)

    def expect_models(self) -> None:
        """Have this spare and all later ones ready for a model, which costs them time and memory."""
        if not self._expects_models:
            self._expects_models = True
            if self.drop():
                self._renew()

    def take(self) -> StartingWorker:
        taken = self._next if self._next and self._next.worker.alive else self._start()
        self._renew()
        return taken

    def relieve(self, taker: object) -> None:
        """A context takes half a gigabyte, so there is a spare only while somebody has a worker to replace."""
        self._takers.discard(taker)
        if not self._takers:
            self.drop()

    def drop(self) -> Worker | None:
        if (dropped := self._next) is None:
            return None
        self._next = None
        dropped.worker.kill(None)
        return dropped.worker

    def _start(self) -> StartingWorker:
        return start_worker("user", self._device, self._policy, expects_models=self._expects_models)

    def _renew(self) -> None:
        self._next = None
        with contextlib.suppress(Error):  # The next taker tries for itself, and hears why.
            start = self._next = self._start()
            start.worker.on_exit = lambda _: self._replace(start)

    def _replace(self, ended: StartingWorker) -> None:
        if self._next is ended and ended.failure.done() and not ended.failure.result():
            self._renew()
