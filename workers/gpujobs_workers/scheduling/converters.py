"""Workers for bulk work in Python, such as on large JSON. In a thread, it would stall the event loop."""

import asyncio

from gpujobs.core.errors import WorkerLost
from gpujobs_workers.devices.physical import PhysicalDevice
from gpujobs_workers.ipc.messages import R, Request
from gpujobs_workers.memory.buffers import Block
from gpujobs_workers.scheduling.lane import Lane
from gpujobs_workers.scheduling.policy import Budget, Policy

_CONVERTERS = 2
_CONVERSION_S = 600


class Converters:
    def __init__(self, policy: Policy) -> None:
        self._lanes = [Lane("the converter", "converter", None, policy, PhysicalDevice()) for _ in range(_CONVERTERS)]

    async def convert(self, request: Request, block: Block, expected: type[R], owner: str) -> tuple[R, Block]:
        lane = min(self._lanes, key=lambda lane: lane.load)
        try:
            result, answer = await lane.call(request, [block], expected, Budget(_CONVERSION_S, owner=owner))
        except WorkerLost:  # The job may have happened already, so it is not for the caller to try again.
            result, answer = await lane.call(request, [block], expected, Budget(_CONVERSION_S, owner=owner))
        return result, answer.data

    async def close(self) -> None:
        await asyncio.gather(*(lane.close() for lane in self._lanes))
