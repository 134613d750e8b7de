"""Counting and logging jobs. A job only joins a list as it ends, and the list is worked off a little later."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpujobs_service.tickets import Ticket
from gpujobs_workers.admission import Admission
from gpujobs_workers.device import Device
from gpujobs_workers.fleet import Fleet

log = logging.getLogger("gpujobs")

_DELAY_S = 0.02
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 600, 3600)
_READINGS = {
    "utilization_percent": "utilization_percent",
    "temperature_c": "temperature_celsius",
    "power_w": "power_watts",
    "ecc_uncorrected": "uncorrected_ecc_errors",
}


class Metrics(Collector):
    def __init__(self, fleet: Fleet[Device], admission: Admission) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._fleet = fleet
        self._admission = admission
        self._ended: list[Ticket] = []
        self._jobs = Counter("gpujobs_jobs", "Jobs that ended.", ("op", "device", "outcome"), registry=registry)
        self._queue, self._run = (
            Histogram(f"gpujobs_{name}_seconds", meaning, ("device",), registry=registry, buckets=_SECONDS)
            for name, meaning in (("queue", "A job's wait."), ("run", "A job's time in its worker, building included."))
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def note(self, ticket: Ticket) -> None:
        if not self._ended:
            asyncio.get_running_loop().call_later(_DELAY_S, self.catch_up)
        self._ended.append(ticket)

    def catch_up(self) -> None:
        ended, self._ended = self._ended, []
        for ticket in ended:
            outcome = ticket.error.code if ticket.error else "succeeded"
            self._jobs.labels(ticket.op, ticket.device or "none", outcome).inc()
            if ticket.device:
                self._queue.labels(ticket.device).observe(ticket.budget.queued_s)
            if ticket.is_running:
                self._run.labels(ticket.device).observe(ticket.budget.worked_s)
            if log.isEnabledFor(level := logging.INFO if ticket.error or ticket.is_spooled else logging.DEBUG):
                fields = {"job": ticket.id, "key": ticket.owner, "op": ticket.op, "device": ticket.device}
                detail = {"detail": str(ticket.error)} if ticket.error else {}
                log.log(
                    level,
                    "a job ended",
                    extra={"fields": fields | {"outcome": outcome} | detail | dict(ticket.record()["timing"])},
                )

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("gpujobs_request_memory_bytes", "Held by requests.", self._admission.used_bytes)
        devices = self._fleet.devices
        conditions = list(map(self._fleet.condition, devices))
        gauges: dict[str, tuple[str, Sequence[float | None]]] = {
            "ready": ("Whether it has a worker.", [each.state == "ready" for each in devices]),
            "queued_jobs": ("Jobs waiting.", [each.queued for each in devices]),
            "memory_total_bytes": ("Its memory.", [each.spec.total_bytes for each in devices]),
            "memory_free_bytes": ("As last measured.", [each.free_bytes for each in conditions]),
            **{
                name: ("From NVML.", [each.telemetry.get(field) for each in conditions])
                for field, name in _READINGS.items()
            },
        }
        for name, (meaning, values) in gauges.items():
            family = GaugeMetricFamily(f"gpujobs_device_{name}", meaning, labels=["device"])
            for device, value in zip(devices, values, strict=True):
                if value is not None:
                    family.add_metric([device.id], value)
            yield family
        restarts = CounterMetricFamily("gpujobs_device_restarts", "Workers that were replaced.", labels=["device"])
        for device, condition in zip(devices, conditions, strict=True):
            restarts.add_metric([device.id], condition.restarts)
        yield restarts
