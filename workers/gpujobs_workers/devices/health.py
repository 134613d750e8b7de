"""Whether a device works, found out by working; and whether a worker that is taking long is working or hung."""

import asyncio
import contextlib
import time
import weakref

import psutil

from gpujobs.core.errors import DeviceUnavailable, Error, QueueFull, QueueTimeout, Timeout, WorkerLost
from gpujobs_workers.devices.local import LocalDevice
from gpujobs_workers.ipc import selftest
from gpujobs_workers.ipc.messages import Measure, RunResult
from gpujobs_workers.process.worker import Worker
from gpujobs_workers.scheduling.lane import Lane
from gpujobs_workers.scheduling.policy import Budget

_PROBE_S = 3.0
_PATIENCE_S = 1.0
_PROBE_START_S = 30.0
_LEAST_SILENCE_S = 5.0
_OWNER = " health"  # Anyone can ask for a check, so checks have a queue of their own.


def is_at_work(device: LocalDevice) -> bool:
    """Whether it is in the middle of a job that is within its deadline. A probe would only queue behind that."""
    lane = device.builtin
    is_in_job = lane.state == "ready" and lane.running not in (None, selftest.SUM, Measure())
    return is_in_job and lane.worker is not None and _pulse(lane.worker) is not None


async def probe(device: LocalDevice) -> None:
    """Do real work now, and raise unless it comes out right. Beside a long job, another worker does it."""
    if device.builtin.state in ("starting", "restarting"):
        raise DeviceUnavailable(f"{device.id} is {device.builtin.state}")
    try:
        try:
            await _add(device.builtin, _PATIENCE_S)
        except (QueueFull, QueueTimeout):
            await (_add(device.probe_lane, _PROBE_START_S) if is_at_work(device) else _add(device.builtin, _PROBE_S))
    except (QueueFull, QueueTimeout, Timeout):
        raise DeviceUnavailable(f"{device.id} did not answer within {_PROBE_S:g} s") from None
    except Error as error:
        raise DeviceUnavailable(error.reason) from None


async def watch(device: LocalDevice, interval_s: float) -> None:
    """So that a fault is found, and its worker replaced, before the next job or health check comes upon it."""
    silence_s = max(interval_s, _LEAST_SILENCE_S)
    pulses: weakref.WeakKeyDictionary[Worker, tuple[object, float]] = weakref.WeakKeyDictionary()
    # Waiting for a CPU or for one of NVIDIA's cards takes processor time. Other drivers may sleep.
    must_be_busy = device.type == "cpu" or device.spec.is_nvidia
    while True:
        await asyncio.sleep(interval_s)
        now = time.monotonic()
        for _, worker in device.workers:
            pulse = _pulse(worker)
            is_excused = pulse is not None and not (worker.is_in_call and must_be_busy)
            if is_excused or worker not in pulses or pulses[worker][0] != (pulse, worker.calls):
                pulses[worker] = (pulse, worker.calls), now
            elif now - pulses[worker][1] >= silence_s:
                worker.kill(WorkerLost(f"the worker did nothing for {silence_s:g} s, so it was taken for hung"))
        if device.builtin.state == "ready" and device.builtin.idle_s >= interval_s / 2:
            with contextlib.suppress(Error):
                await _add(device.builtin, _PROBE_S)


async def _add(lane: Lane, patience_s: float) -> None:
    body, expected = selftest.draw_sum()
    _, answer = await lane.call(selftest.SUM, [b"", body, b""], RunResult, Budget(_PROBE_S, patience_s, _OWNER))
    if answer.data != expected:
        wrong = DeviceUnavailable(f"{lane.name} got a sum wrong")
        if lane.worker:
            lane.worker.kill(wrong)
        raise wrong


def _pulse(worker: Worker) -> float | None:
    """The processor time that it has used, or None if it is stopped or gone."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(worker.pid)
        if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE):
            return sum(process.cpu_times()[:4])
    return None
