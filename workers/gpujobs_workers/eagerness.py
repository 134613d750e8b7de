"""Waking a process takes about as long as a small job on a GPU, so around one, both sides poll for a moment."""

import asyncio
import os
import time

from gpujobs_workers.spec import DeviceSpec

POLL_S = 0.002

_has_cores_to_spare = len(os.sched_getaffinity(0)) >= 4
_until = 0.0


def is_eager(device: DeviceSpec | None) -> bool:
    return _has_cores_to_spare and device is not None and device.type != "cpu"


def stay_awake(loop: asyncio.AbstractEventLoop) -> None:
    """An event loop that has a callback ready does not sleep."""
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
