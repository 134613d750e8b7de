"""Large bodies, moved between a socket and shared memory by threads.

ASGI hands a body over in small copies, on the event loop. This is several times as fast, several can go at once, and
the loop stays free for small jobs. A slow peer is waited for on the loop, where it holds no thread.
"""

import asyncio
import contextlib
import functools
import select
import socket
import struct
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect

from gpujobs.core.wire.answer import Chunk
from gpujobs_workers.cancelling import to_the_end
from gpujobs_workers.memory.admission import Account

_PATIENCE_MS = 5
_TURN_BYTES = 64 << 20
_WAKE_BYTES = 2 << 20
"""A reader sleeps until this much has come. Waking it for each packet takes a third of a local sender's time."""
_AHEAD_BYTES = 128 << 10
"""How far a writer gets ahead of the wire. Filling the socket's buffer makes a local reader take half as long again."""
_SLOWEST_BYTES_PER_S = 4096

_threads = ThreadPoolExecutor(16, "gpujobs-bulk")


class MinRateTimeout:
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


async def receive(peer: socket.socket, body: memoryview, timeout: MinRateTimeout, account: Account) -> None:
    """Raises `TimeoutError` on a stall."""
    while body:
        async with timeout.waiting():
            await _ready(peer, select.POLLIN)
        await account.admit(len(turn := body[:_TURN_BYTES]))
        count = await _in_a_thread(functools.partial(_receive_some, peer, turn))
        account.refund(len(turn) - count)  # Memory is only taken as it is filled.
        timeout.reward(count)
        body = body[count:]


async def send(peer: socket.socket, chunks: Sequence[Chunk]) -> None:
    """The socket blocks at times, so the loop must leave it alone. Linux drops a peer that stops reading."""
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, _PATIENCE_MS * 1000))
    unsent = deque(memoryview(chunk) for chunk in chunks if chunk)
    while await _in_a_thread(functools.partial(_send_some, peer, unsent)):
        await _ready(peer, select.POLLOUT)


async def _ready(peer: socket.socket, event: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    is_reading = event == select.POLLIN
    (loop.add_reader if is_reading else loop.add_writer)(peer.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if is_reading else loop.remove_writer)(peer.fileno())


async def _in_a_thread(move: Callable[[], int | None]) -> int:
    """`move` gives None if the peer has gone."""
    if (count := await to_the_end(asyncio.get_running_loop().run_in_executor(_threads, move))) is None:
        raise ClientDisconnect  # Raised in the thread, it would tie the views into a cycle with its future.
    return count


def _receive_some(peer: socket.socket, room: memoryview) -> int | None:
    """For as long as the peer keeps up. Returns how many bytes came."""
    filled = 0
    while filled < len(room):
        try:
            if not (count := peer.recv_into(room[filled:])):
                return None
            filled += count
        except BlockingIOError:
            if not _more_comes(peer, min(len(room) - filled, _WAKE_BYTES)):
                break
        except OSError:
            return None
    return filled


def _more_comes(peer: socket.socket, wanted_bytes: int) -> bool:
    poll = select.poll()
    poll.register(peer, select.POLLIN)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted_bytes)
    poll.poll(_PATIENCE_MS)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return bool(poll.poll(0))


def _send_some(peer: socket.socket, unsent: deque[memoryview]) -> int | None:
    """Just ahead of the peer while it keeps up, then a full buffer. Returns how many chunks are left."""
    try:
        with _just_ahead(peer):
            _send_what_fits(peer, unsent)
        _send_what_fits(peer, unsent)
    except OSError:
        return None
    return len(unsent)


@contextlib.contextmanager
def _just_ahead(peer: socket.socket) -> Iterator[None]:
    """The many short waits are left to a blocking call, since Python would need the interpreter's lock after each."""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _AHEAD_BYTES)
    peer.setblocking(True)
    try:
        yield
    finally:
        peer.setblocking(False)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)


def _send_what_fits(peer: socket.socket, unsent: deque[memoryview]) -> None:
    with contextlib.suppress(BlockingIOError):
        while unsent and (count := peer.send(unsent[0])) == len(unsent[0]):
            unsent.popleft()
        if unsent:
            unsent[0] = unsent[0][count:]
