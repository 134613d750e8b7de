"""Which device a job goes to."""

import itertools
from collections.abc import Awaitable, Callable, Sequence, Set
from typing import NamedTuple, TypeVar

from gpujobs.core.errors import DeviceNotFound, DeviceUnavailable, OutOfMemory, Unsupported, brief
from gpujobs.core.programs import RUNTIME
from gpujobs.core.selector import REACHED_BY_OPENCL, Selector
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.devices.device import Device
from gpujobs_workers.devices.manager import DeviceManager

T = TypeVar("T")


class Needs(NamedTuple):
    ops: Set[str] = frozenset()
    languages: Set[str] = frozenset()
    dtypes: Set[str] = frozenset()

    def unmet_by(self, device: Device) -> str | None:
        spec = device.spec
        if missing := self.languages - spec.languages:
            return f"{device.id} runs no {' or '.join(sorted(missing))} kernels"
        if missing := self.ops - spec.ops:
            why = f" ({spec.no_models})" if "onnx" in missing and spec.no_models else ""
            return f"{device.id} lacks the op {', '.join(sorted(missing))}{why}"
        if missing := self.dtypes - spec.dtypes:
            return f"{device.id} lacks the dtype {', '.join(sorted(missing))}"
        return None


class Placement:
    """The devices that could run one job. It can be asked again as they change."""

    def __init__(
        self,
        manager: DeviceManager[Device],
        selector: Selector,
        needs: Needs,
        arrays: Sequence[Storage] = (),
        *,
        is_accepted: bool = False,
    ) -> None:
        self._manager = manager
        self._selector = selector
        self._needs = needs
        self._arrays = arrays
        self._is_accepted = is_accepted
        self._among: list[Device] | None = None
        self._able: list[Device] = []
        self._twins: set[Device] = set()
        """Only between these does the load decide."""
        self.favourites: list[Device] = []
        """The most preferred, and its twins."""

    def ranked(self, *, is_due: bool = False) -> list[Device]:
        """Best first, and at least one. A job that `is_due` has done its waiting, so those that are still waiting
        outside the lanes are not in its way."""
        if self._among is not self._manager.devices:
            self._look()

        def rank(device: Device) -> tuple[int, ...]:
            kind, backend = device.preference
            on_device, on_node = self._manager.nearness(device, self._arrays) if self._arrays else (0, 0)
            load = device.load(with_expected=not is_due) if device in self._twins else 0
            return device.state == "failed", kind, -on_device, -on_node, backend, load

        return sorted(self._able, key=rank) if len(self._able) > 1 else self._able

    def best(self) -> Device:
        """The first of those, found without ranking them where that can be done."""
        if self._among is self._manager.devices and not self._arrays:
            first = self._able[0]
            if first not in self._twins and first.state != "failed":
                return first
        return self.ranked()[0]

    def working(self) -> Device:
        """The best, unless even that has failed."""
        if (best := self.best()).state == "failed":
            raise DeviceUnavailable(f"{best.id} has failed: {self._manager.condition(best).failure}")
        return best

    def _look(self) -> None:
        try:
            able = _able(self._manager, self._selector, self._needs)
        except (DeviceNotFound, Unsupported) as error:
            if self._is_accepted and self._manager.can_grow:  # Another may come.
                raise DeviceUnavailable(f"the node that could run it is gone: {error.reason}") from None
            raise
        pairs = (pair for pair in itertools.pairwise(able) if pair[0].preference == pair[1].preference)
        self._among, self._able, self._twins, self._is_accepted = self._manager.devices, able, set().union(*pairs), True
        self.favourites = [each for each in able if each.preference == able[0].preference]


async def first_to_take(devices: Sequence[Device], attempt: Callable[[Device], Awaitable[T]]) -> T:
    """A device that refuses has changed nothing, so the next may have a try. If all do, the best one's reason holds."""
    refusals = []
    for device in devices:
        try:
            return await attempt(device)
        except (DeviceUnavailable, OutOfMemory, Unsupported) as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _able(manager: DeviceManager[Device], selector: Selector, needs: Needs) -> list[Device]:
    matches = selector.select(manager.devices)
    if manager.can_grow and not manager.devices:
        raise DeviceUnavailable(f"no node of the cluster has a device yet{_hints(manager, {'ray'})}")
    if not matches:
        present = ", ".join(f"{device.id} ({device.type})" for device in manager.devices) or "none"
        named = {each.backend or ("cuda" if each.type == "gpu" else "") for each in selector.filters}
        reason = f"{brief(selector.text)} matches no device; the devices are {present}{_hints(manager, named)}"
        raise DeviceNotFound(reason, field="device")
    if not (able := [device for device in matches if not needs.unmet_by(device)]):
        reasons = "; ".join(filter(None, map(needs.unmet_by, matches)))
        others = ", ".join(device.id for device in manager.devices if not needs.unmet_by(device))
        raise Unsupported(f"{reasons}; {others} can run it" if others else reasons + _language_hints(manager, needs))
    return able


def _language_hints(manager: DeviceManager[Device], needs: Needs) -> str:
    hints = _hints(manager, {runtime for language, runtime in RUNTIME.items() if language in needs.languages})
    return hints + ". For a CPU device that runs SPIR-V: pip install '.[spirv]'" * ("spirv" in needs.languages)


def _hints(manager: DeviceManager[Device], backends: Set[str]) -> str:
    hints = [
        f". {each['backend']} is unavailable: {each['reason']} ({each['hint']})"
        for each in manager.unavailable
        if each["backend"] in backends
    ]
    if not backends.isdisjoint(REACHED_BY_OPENCL):
        hints.append(". AMD and Intel cards are reached through OpenCL: use opencl:gpu")
    return "".join(hints)
