"""All the devices that a service has: one machine's, or a cluster's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from gpujobs.core.records import Unavailable
from gpujobs.core.selector import Selector
from gpujobs_workers.arrays.residency import Residency
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.devices.device import Condition, Device
from gpujobs_workers.devices.spec import DeviceSpec, preference
from gpujobs_workers.memory.buffers import ResourceScope
from gpujobs_workers.scheduling.call import CallContext
from gpujobs_workers.scheduling.execution import BoundPlan, Execution

D = TypeVar("D", bound=Device)

Numbering = Callable[[str, Sequence[tuple[str, str]]], list[int]]
"""Gives all of a node's devices, each a backend and an identity, the indices in their ids."""

THIS_NODE = ""
"""What the front end's machine is numbered under. Not its host name, which a container changes at every start."""


class DeviceManager(ABC, Generic[D]):
    can_grow: ClassVar[bool] = False
    """Whether a device that it lacks may yet come."""

    def __init__(self, residency: Residency) -> None:
        self.devices: list[D] = []
        """In order of preference. When they change, this is a new list."""
        self.unavailable: list[Unavailable] = []
        self.residency = residency
        self.changed: asyncio.Future[None] = asyncio.Future()
        """Done, and replaced, when a node comes or goes."""

    @abstractmethod
    async def start(self, number: Numbering) -> None:
        """Find the devices, and begin to start a worker on each."""

    @abstractmethod
    async def settled(self) -> None:
        """Wait for each device's first worker to start, or be given up on."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def refresh(self, devices: Iterable[D]) -> None:
        """Bring their conditions up to date, as far as that takes only a moment."""

    @abstractmethod
    def condition(self, device: D) -> Condition: ...

    @abstractmethod
    async def probe(self, device: D, *, unless_at_work: bool = False) -> None:
        """Do real work on it now, and raise `DeviceUnavailable` unless that comes out right."""

    @abstractmethod
    async def probe_confined(self, device: D) -> None:
        """Raise `DeviceUnavailable` unless a confined worker starts on it, and runs a kernel if it offers those."""

    @abstractmethod
    def nearness(self, device: D, arrays: Sequence[Storage]) -> tuple[int, int]:
        """How many of their bytes are in its own memory, and how many need not cross a network."""

    @abstractmethod
    async def place(self, device: D, storage: Storage) -> None:
        """Ahead of the array's first job there."""

    @abstractmethod
    def execution(self, device: D, bound: BoundPlan, resources: ResourceScope, context: CallContext) -> Execution: ...


class _Numbered(NamedTuple):
    id: str
    backend: str
    type: str
    spec: DeviceSpec


def listing_order(device: Device | _Numbered) -> tuple[int, ...]:
    return *preference(device.spec), int(device.id.partition(":")[2])


def identify(node: str, found: Iterable[DeviceSpec], wanted: Selector, number: Numbering) -> dict[str, DeviceSpec]:
    """Those of a node's devices that are wanted, by id, in order of preference."""
    specs = sorted(found, key=preference)
    indices = number(node, [(spec.backend, spec.identity) for spec in specs])
    numbered = [
        _Numbered(f"{spec.backend}:{index}", spec.backend, spec.type, spec)
        for spec, index in zip(specs, indices, strict=True)
    ]
    return {each.id: each.spec for each in wanted.select(sorted(numbered, key=listing_order))}
