"""Which device a job goes to."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from gpujobs._errors import DeviceNotFound, DeviceUnavailable, Unsupported, brief
from gpujobs._programs import RUNTIME
from gpujobs._selector import REACHED_BY_OPENCL, Selector
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.device import Device
from gpujobs_workers.fleet import Fleet, preference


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


def candidates(
    fleet: Fleet[Device], selector: Selector, needs: Needs, arrays: Sequence[Storage] = (), *, is_due: bool = False
) -> list[Device]:
    """The matching devices that can run the whole job, best first. There is at least one.

    A job that `is_due` has done its waiting, so those that are still waiting outside the lanes are not in its way.
    """
    matches = selector.select(fleet.devices)
    if fleet.can_grow and not fleet.devices:
        raise DeviceUnavailable(f"no node of the cluster has a device yet{_hints(fleet, {'ray'})}")
    if not matches:
        present = ", ".join(f"{device.id} ({device.type})" for device in fleet.devices) or "none"
        named = {each.backend or ("cuda" if each.type == "gpu" else "") for each in selector.filters}
        reason = f"{brief(selector.text)} matches no device; the devices are {present}{_hints(fleet, named)}"
        raise DeviceNotFound(reason, field="device")

    able = [device for device in matches if not needs.unmet_by(device)]
    if not able:
        reasons = "; ".join(filter(None, map(needs.unmet_by, matches)))
        others = ", ".join(device.id for device in fleet.devices if not needs.unmet_by(device))
        raise Unsupported(f"{reasons}; {others} can run it" if others else reasons + _language_hints(fleet, needs))

    def rank(device: Device) -> tuple[int, ...]:
        kind, backend = preference(device.spec)
        on_device, on_node = fleet.nearness(device, arrays) if arrays else (0, 0)
        return device.state == "failed", kind, -on_device, -on_node, backend, device.load(with_expected=not is_due)

    return sorted(able, key=rank) if len(able) > 1 else able


def candidates_again(
    fleet: Fleet[Device], selector: Selector, needs: Needs, arrays: Sequence[Storage], *, is_due: bool = False
) -> list[Device]:
    """For a job that has been accepted. If its node has gone, another may come."""
    try:
        return candidates(fleet, selector, needs, arrays, is_due=is_due)
    except (DeviceNotFound, Unsupported) as error:
        if fleet.can_grow:
            raise DeviceUnavailable(f"the node that could run it is gone: {error.reason}") from None
        raise


def _language_hints(fleet: Fleet[Device], needs: Needs) -> str:
    hints = _hints(fleet, {runtime for language, runtime in RUNTIME.items() if language in needs.languages})
    return hints + ". For a CPU device that runs SPIR-V: pip install '.[spirv]'" * ("spirv" in needs.languages)


def _hints(fleet: Fleet[Device], backends: Set[str]) -> str:
    hints = [
        f". {each['backend']} is unavailable: {each['reason']} ({each['hint']})"
        for each in fleet.unavailable
        if each["backend"] in backends
    ]
    if not backends.isdisjoint(REACHED_BY_OPENCL):
        hints.append(". AMD and Intel cards are reached through OpenCL: use opencl:gpu")
    return "".join(hints)
