"""Which device a job goes to."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from gpujobs._errors import DeviceNotFound, Unsupported, brief
from gpujobs._programs import RUNTIME
from gpujobs._selector import REACHED_BY_OPENCL, Selector
from gpujobs_workers.arrays.storage import Storage
from gpujobs_workers.device import Device
from gpujobs_workers.supervisor import Supervisor, preference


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
    supervisor: Supervisor, selector: Selector, needs: Needs, arrays: Sequence[Storage] = ()
) -> list[Device]:
    """The matching devices that can run the whole job, best first. There is at least one."""
    matches = selector.select(supervisor.devices)
    if not matches:
        present = ", ".join(f"{device.id} ({device.type})" for device in supervisor.devices) or "none"
        named = {each.backend or ("cuda" if each.type == "gpu" else "") for each in selector.filters}
        reason = f"{brief(selector.text)} matches no device; the devices are {present}{_hints(supervisor, named)}"
        raise DeviceNotFound(reason, field="device")

    able = [device for device in matches if not needs.unmet_by(device)]
    if not able:
        reasons = "; ".join(filter(None, map(needs.unmet_by, matches)))
        others = ", ".join(device.id for device in supervisor.devices if not needs.unmet_by(device))
        raise Unsupported(f"{reasons}; {others} can run it" if others else reasons + _language_hints(supervisor, needs))

    def rank(device: Device) -> tuple[int, ...]:
        kind, backend = preference(device.spec)
        # Every CPU device reads the same memory.
        held = sum(each.type.nbytes for each in arrays if device in each.copies and device.type != "cpu")
        return device.builtin.state == "failed", kind, -held, backend, device.load

    return sorted(able, key=rank) if len(able) > 1 else able


def _language_hints(supervisor: Supervisor, needs: Needs) -> str:
    hints = _hints(supervisor, {runtime for language, runtime in RUNTIME.items() if language in needs.languages})
    return hints + ". For a CPU device that runs SPIR-V: pip install '.[spirv]'" * ("spirv" in needs.languages)


def _hints(supervisor: Supervisor, backends: Set[str]) -> str:
    hints = [
        f". {each['backend']} is unavailable: {each['reason']} ({each['hint']})"
        for each in supervisor.unavailable
        if each["backend"] in backends
    ]
    if not backends.isdisjoint(REACHED_BY_OPENCL):
        hints.append(". AMD and Intel cards are reached through OpenCL: use opencl:gpu")
    return "".join(hints)
