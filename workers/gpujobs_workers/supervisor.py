"""One machine's devices and workers."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from gpujobs._errors import Error, WorkerLost
from gpujobs._records import Unavailable
from gpujobs._selector import BACKENDS, TYPES, Selector
from gpujobs_workers import health
from gpujobs_workers.buffers import Block
from gpujobs_workers.builds import Builds
from gpujobs_workers.card import Card
from gpujobs_workers.device import Device
from gpujobs_workers.lane import Lane
from gpujobs_workers.messages import Discover, Discovered, Request
from gpujobs_workers.policy import Budget, Policy
from gpujobs_workers.process import Worker
from gpujobs_workers.spec import DeviceSpec
from gpujobs_workers.start import R, call_once
from gpujobs_workers.telemetry import Telemetry

_CONVERTERS = 2
_CONVERSION_S = 600
_CPU_BACKENDS = ("numpy", "onnx", "opencl")  # OpenCL comes last, since it has to compile first.


def preference(spec: DeviceSpec) -> tuple[int, int]:
    """Lower is better: a GPU first, then the faster backend."""
    return TYPES.index(spec.type), (_CPU_BACKENDS if spec.type == "cpu" else BACKENDS).index(spec.backend)


def _hardware(spec: DeviceSpec) -> str:
    return "cpu" if spec.type == "cpu" else spec.uuid or spec.identity


class Supervisor:
    def __init__(self, policy: Policy, builds: Builds) -> None:
        self.devices: list[Device] = []
        """In order of preference."""
        self.unavailable: list[Unavailable] = []
        self.protections: list[str] = []
        """Those that this host can put on users' code."""
        self.telemetry = Telemetry(policy)
        self._timers: list[asyncio.Task[None]] = []
        self._policy = policy
        self._builds = builds
        self._converters = [Lane("the converter", "converter", None, policy, Card()) for _ in range(_CONVERTERS)]

    async def convert(self, request: Request, block: Block, expected: type[R], owner: str) -> tuple[R, Block]:
        """Do bulk work in Python, such as on large JSON. In a thread, it would stall the event loop."""
        lane = min(self._converters, key=lambda lane: lane.load)
        try:
            result, answer = await lane.call(request, [block], expected, Budget(_CONVERSION_S, owner=owner))
        except WorkerLost:  # The job may have happened already, so it is not for the caller to try again.
            result, answer = await lane.call(request, [block], expected, Budget(_CONVERSION_S, owner=owner))
        return result, answer.data

    async def start(self, wanted: Selector, number: Callable[[DeviceSpec], int]) -> None:
        """Find the devices, and begin to start a worker on each. `number` gives a device its index for good."""
        found = await asyncio.gather(*(self._discover(backend) for backend in BACKENDS if wanted.admits(backend)))
        numbered = [(number(spec), spec) for each in found for spec in sorted(each.devices, key=preference)]
        numbered.sort(key=lambda pair: (preference(pair[1]), pair[0]))
        cards: defaultdict[str, Card] = defaultdict(Card)
        self.devices = wanted.select(
            [
                Device(f"{spec.backend}:{n}", spec, self._policy, cards[_hardware(spec)], self._builds)
                for n, spec in numbered
            ]
        )
        self.unavailable = [reason for each in found for reason in each.unavailable]
        self.protections = max((each.protections for each in found), key=len, default=[])
        for device in self.devices:
            device.builtin.start()
            self._timers.append(asyncio.create_task(health.watch(device, self._policy.health_interval_s)))
        self.telemetry.follow(device.spec for device in self.devices)
        self._timers.append(asyncio.create_task(self._follow_cards()))

    async def refresh(self, devices: Iterable[Device]) -> None:
        """Bring their free memory and their telemetry up to date, as far as that takes only a moment."""
        await asyncio.gather(self.telemetry.refresh(), *(device.refresh() for device in devices))

    async def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        lanes = [*self._converters, self.telemetry.lane]
        await asyncio.gather(*(lane.close() for lane in lanes), *(each.close() for each in self.devices))

    async def _follow_cards(self) -> None:
        """Xid errors are only heard of by a monitor that is running."""
        while True:
            await self.telemetry.refresh()
            await asyncio.sleep(min(self._policy.health_interval_s, self._policy.idle_s / 2))

    async def _discover(self, backend: str) -> Discovered:
        # A broken driver can crash or hang whichever process asks it what it has.
        worker = Worker("builtin", self._policy.site)
        try:
            return await call_once(worker, Discover(backend), Discovered, self._policy.start_timeout_s)
        except Error as error:
            hint = "its driver or library is broken: reinstall it, or leave the backend out with --devices"
            return Discovered([], [Unavailable(backend=backend, reason=error.reason, hint=hint)])
        finally:
            worker.kill(None)
            await asyncio.shield(worker.exited)
