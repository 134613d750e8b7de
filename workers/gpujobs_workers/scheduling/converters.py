"""Workers for bulk work in Python, such as on large JSON. In a thread, it would stall the event loop."""

import asyncio

from gpujobs.core.errors import WorkerLost
from gpujobs_workers.ipc.messages import R, Request
from gpujobs_workers.memory.buffers import Block
from gpujobs_workers.process.transport import ProcessTransport
from gpujobs_workers.scheduling.call import Call, CallContext
from gpujobs_workers.scheduling.lane import Lane
from gpujobs_workers.scheduling.policy import Policy

_CONVERTERS = 2
_CONVERSION_S = 600


class Converters:
    def __init__(self, policy: Policy) -> None:
        self._transports = [ProcessTransport("converter", policy) for _ in range(_CONVERTERS)]
        self._lanes = [Lane("the converter", policy.max_queued, transport) for transport in self._transports]

    async def convert(self, request: Request, block: Block, expected: type[R], owner: str) -> tuple[R, Block]:
        lane = min(self._lanes, key=lambda lane: lane.load)
        try:
            result, reply = await lane.call(Call(request, CallContext(_CONVERSION_S, owner=owner), [block]), expected)
        except WorkerLost:  # The job may have happened already, so it is not for the caller to try again.
            result, reply = await lane.call(Call(request, CallContext(_CONVERSION_S, owner=owner), [block]), expected)
        return result, reply.data

    async def close(self) -> None:
        await asyncio.gather(*(transport.close() for transport in self._transports))
