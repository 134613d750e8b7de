"""What NVML says of NVIDIA's cards. They are looked up by UUID, since its indices are not CUDA's."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from gpujobs_workers.ipc import messages

_THROTTLES = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
_MOST_XIDS = 16


def _ecc_errors(card: Any, kind: int) -> Any:
    return nvml.nvmlDeviceGetTotalEccErrors(card, kind, nvml.NVML_VOLATILE_ECC)


def _throttles(card: Any) -> list[str]:
    reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
    return [name for bit, name in _THROTTLES.items() if reasons & bit]


_FIELDS: dict[str, Callable[[Any], Any]] = {
    "driver_version": lambda _: nvml.nvmlSystemGetDriverVersion(),
    "utilization_percent": lambda card: nvml.nvmlDeviceGetUtilizationRates(card).gpu,
    "memory_used_bytes": lambda card: nvml.nvmlDeviceGetMemoryInfo(card).used,
    "temperature_c": lambda card: nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU),
    "fan_percent": lambda card: nvml.nvmlDeviceGetFanSpeed(card),
    "power_w": lambda card: nvml.nvmlDeviceGetPowerUsage(card) / 1000,
    "power_limit_w": lambda card: nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000,
    "clock_mhz": lambda card: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM),
    "throttling": _throttles,
    "ecc_corrected": lambda card: _ecc_errors(card, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": lambda card: _ecc_errors(card, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}


class Monitor:
    def __init__(self) -> None:
        self._cards: dict[str, Any] = {}
        self._events: Any = None
        self._xids: defaultdict[str, deque[dict[str, Any]]] = defaultdict(lambda: deque(maxlen=_MOST_XIDS))
        with contextlib.suppress(nvml.NVMLError):  # Every field is then refused in its turn.
            nvml.nvmlInit()
            self._events = nvml.nvmlEventSetCreate()

    def __call__(self, request: messages.Request, blocks: list[memoryview]) -> tuple[messages.TelemetryReadings]:
        assert isinstance(request, messages.ReadTelemetry)
        self._collect_xids()
        return (messages.TelemetryReadings({uuid: self._read(uuid) for uuid in request.uuids}),)

    def _read(self, uuid: str) -> dict[str, Any]:
        found: dict[str, Any] = dict.fromkeys(_FIELDS)
        if card := self._card(uuid):
            for name, read in _FIELDS.items():
                with contextlib.suppress(nvml.NVMLError):
                    found[name] = read(card)
        return found | {"xid_errors": list(self._xids[uuid]) if uuid in self._xids else None}

    def _card(self, uuid: str) -> Any:
        if uuid not in self._cards:
            with contextlib.suppress(nvml.NVMLError):
                card = self._cards[uuid] = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
                nvml.nvmlDeviceRegisterEvents(card, nvml.nvmlEventTypeXidCriticalError, self._events)
                self._xids[uuid].clear()
        return self._cards.get(uuid)

    def _collect_xids(self) -> None:
        with contextlib.suppress(nvml.NVMLError):  # Which is also how it says that there are no more.
            for _ in range(1024 if self._xids else 0):
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
                seen = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
                uuid = nvml.nvmlDeviceGetUUID(event.device).removeprefix("GPU-")
                self._xids[uuid].append({"xid": event.eventData, "seen_at": seen})
