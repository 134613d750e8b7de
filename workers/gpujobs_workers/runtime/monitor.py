"""Reads NVIDIA cards' telemetry from NVML. A card is looked up by its UUID, since NVML's indices are not CUDA's."""

import contextlib
import time
from collections import deque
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


def is_exclusive(uuid: str) -> bool:
    """Say whether only one process at a time may use the card. The answer is False if NVML will not tell."""
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            mode = nvml.nvmlDeviceGetComputeMode(nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
            return bool(mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        finally:
            nvml.nvmlShutdown()
    return False


def _find_card(uuid: str) -> Any:
    """Return the card's handle. For a MIG instance, which has no sensors, return that of the card that it is on."""
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}"))


class Monitor:
    def __init__(self) -> None:
        self._cards: dict[str, Any] = {}
        self._events: Any = None
        self._xids: dict[str, deque[dict[str, Any]]] = {}
        """The latest Xid errors of each card that is listened to, by NVML's own UUID."""
        with contextlib.suppress(nvml.NVMLError):  # Without NVML, every field is None.
            nvml.nvmlInit()
            self._events = nvml.nvmlEventSetCreate()

    def __call__(self, request: messages.Request, blocks: list[memoryview]) -> tuple[messages.TelemetryReadings]:
        assert isinstance(request, messages.ReadTelemetry)
        self._collect_xids()
        return (messages.TelemetryReadings({uuid: self._read(uuid) for uuid in request.uuids}),)

    def _read(self, uuid: str) -> dict[str, Any]:
        found: dict[str, Any] = dict.fromkeys([*_FIELDS, "xid_errors"])
        if card := self._card(uuid):
            for name, read in _FIELDS.items():
                with contextlib.suppress(nvml.NVMLError):
                    found[name] = read(card)
            with contextlib.suppress(nvml.NVMLError, KeyError):
                found["xid_errors"] = list(self._xids[nvml.nvmlDeviceGetUUID(card)])
        return found

    def _card(self, uuid: str) -> Any:
        if uuid not in self._cards:
            with contextlib.suppress(nvml.NVMLError):
                card = self._cards[uuid] = _find_card(uuid)
                if (card_uuid := nvml.nvmlDeviceGetUUID(card)) not in self._xids:
                    nvml.nvmlDeviceRegisterEvents(card, nvml.nvmlEventTypeXidCriticalError, self._events)
                    self._xids[card_uuid] = deque(maxlen=_MOST_XIDS)
        return self._cards.get(uuid)

    def _collect_xids(self) -> None:
        with contextlib.suppress(nvml.NVMLError):  # NVML also raises an error when no event is left.
            for _ in range(1024 if self._xids else 0):
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
                seen = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime())
                if (xids := self._xids.get(nvml.nvmlDeviceGetUUID(event.device))) is not None:
                    xids.append({"xid": event.eventData, "seen_at": seen})
