"""Busy polling. Waking a process takes as long as a small job, so both sides poll briefly around GPU and model jobs."""

import asyncio
import os
import time

from gpujobs_workers.devices.spec import DeviceSpec

POLL_S = 0.005

_has_cores_to_spare = len(os.sched_getaffinity(0)) >= 4
_until = 0.0


def should_poll(device: DeviceSpec | None, role: str) -> bool:
    if not _has_cores_to_spare or device is None:
        return False
    return device.type != "cpu" or (role == "user" and "onnx" in device.ops)


def keep_polling(loop: asyncio.AbstractEventLoop) -> None:
    """Keep the event loop from sleeping for `POLL_S`, by always having a callback ready."""
    global _until
    was_awake, _until = _until, time.monotonic() + POLL_S
    if not was_awake:
        loop.call_soon(_poll, loop)


def _poll(loop: asyncio.AbstractEventLoop) -> None:
    global _until
    if time.monotonic() < _until:
        loop.call_soon(_poll, loop)
    else:
        _until = 0.0
