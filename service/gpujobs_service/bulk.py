"""Large bodies, moved between a socket and shared memory by threads.

ASGI hands a body over in small copies, on the event loop. This is several times as fast, several can go at once, and
the loop stays free for small jobs. A slow peer is waited for on the loop, where it holds no thread.
"""

import asyncio
import contextlib
import select
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect

from gpujobs._wire.answer import Chunk
from gpujobs_workers.admission import Account
from gpujobs_workers.cancelling import to_the_end

_PATIENCE_MS = 5
_TURN_BYTES = 64 << 20
_WAKE_BYTES = 2 << 20
_SLOWEST_BYTES_PER_S = 4096

_threads = ThreadPoolExecutor(16, "gpujobs-bulk")


class Patience:
    """Waiting for a body uses it up, and bytes restore it. So a trickle runs out of it just as silence does."""

    def __init__(self, most_s: float) -> None:
        self._left_s = self._most_s = most_s

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        since = time.monotonic()
        async with asyncio.timeout(self._left_s):
            yield
        self._left_s -= time.monotonic() - since

    def reward(self, nbytes: int) -> None:
        self._left_s = min(self._left_s + nbytes / _SLOWEST_BYTES_PER_S, self._most_s)


async def receive(peer: socket.socket, body: memoryview, patience: Patience, account: Account) -> None:
    """Raises `TimeoutError` on a stall."""
    while body:
        async with patience.waiting():
            await _ready(peer, select.POLLIN)
        await account.admit(len(turn := body[:_TURN_BYTES]))
        count = await _in_a_thread(peer, peer.recv_into, select.POLLIN, [turn])
        account.refund(len(turn) - count)  # Memory is only taken as it is filled.
        patience.reward(count)
        body = body[count:]


async def send(peer: socket.socket, chunks: Sequence[Chunk]) -> None:
    """Linux ends the connection of a peer that stops reading."""
    unsent = [memoryview(chunk) for chunk in chunks if chunk]
    while True:
        await _in_a_thread(peer, peer.send, select.POLLOUT, unsent)
        if not unsent:
            return
        await _ready(peer, select.POLLOUT)


async def _ready(peer: socket.socket, event: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    is_reading = event == select.POLLIN
    (loop.add_reader if is_reading else loop.add_writer)(peer.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if is_reading else loop.remove_writer)(peer.fileno())


async def _in_a_thread(peer: socket.socket, move: Callable[..., int], event: int, views: list[memoryview]) -> int:
    burst = asyncio.get_running_loop().run_in_executor(_threads, _burst, peer, move, event, views)
    if (moved := await to_the_end(burst)) is None:
        raise ClientDisconnect  # Raised in the thread, it would tie the views into a cycle with its future.
    return moved


def _burst(peer: socket.socket, move: Callable[..., int], event: int, views: list[memoryview]) -> int | None:
    """For one turn, or as long as the peer keeps up. What has moved is taken off `views`. None if the peer has gone."""
    moved = 0
    while views and moved < _TURN_BYTES:
        try:
            count = move(views[0])
        except BlockingIOError:
            if _keeps_up(peer, event, len(views[0])):
                continue
            break
        except OSError:
            count = 0
        if not count:
            return None
        moved += count
        views[:1] = [views[0][count:]] if count < len(views[0]) else []
    return moved


def _keeps_up(peer: socket.socket, event: int, wanted_bytes: int) -> bool:
    """A reader sleeps until plenty has come. Waking it for each packet takes a third of a local sender's time."""
    poll = select.poll()
    poll.register(peer, event)
    if event == select.POLLOUT:
        return bool(poll.poll(_PATIENCE_MS))
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(wanted_bytes, _WAKE_BYTES))
    poll.poll(_PATIENCE_MS)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return bool(poll.poll(0))
