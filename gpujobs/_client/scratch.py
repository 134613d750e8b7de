"""Arrays on the service that live as long as a Python object does."""

import asyncio
import contextlib
import os
import queue
import secrets
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import httpx

from gpujobs._client.session import AsyncSession, Options
from gpujobs._client.transport import DirectTransport
from gpujobs.core.errors import Conflict

SCRATCH_PREFIX = "scratch-"
_REQUEST_S, _CLOSING_S = 5, 30


class ScratchArray:
    """An array's id. If `Scratch` made it, the array goes when this does."""

    def __init__(self, array_id: str) -> None:
        self._id = array_id
        self.is_outdated = False

    @property
    def id(self) -> str:
        if self.is_outdated:
            raise Conflict(f"the array {self._id!r} has been changed since remote() gave it; ask for it again")
        return self._id


class Scratch:
    """A collection can interrupt anything, even a request, so it only queues the id, and a thread does the deleting."""

    def __init__(self, options: Options, transport: httpx.BaseTransport | None) -> None:
        self._options = options
        self._transport = transport
        self._sweepers: dict[int, _Sweeper] = {}
        """By process: a forked child has no threads, and must leave its parent's arrays alone."""

    def new(self) -> ScratchArray:
        if (sweeper := self._sweepers.get(os.getpid())) is None:
            made = _Sweeper(self._options, self._transport)
            if (sweeper := self._sweepers.setdefault(os.getpid(), made)) is made:
                made.start()
        stored = ScratchArray(f"{SCRATCH_PREFIX}{secrets.token_hex(8)}")
        sweeper.alive[stored] = weakref.finalize(stored, sweeper.garbage.put, stored.id)
        return stored

    def close(self) -> None:
        """Delete them all. Any that are out of reach expire on the service in the end."""
        if sweeper := self._sweepers.pop(os.getpid(), None):
            sweeper.is_closing = True
            for finalizer in list(sweeper.alive.values()):
                finalizer()
            sweeper.garbage.put(None)
            if sweeper is not threading.current_thread():
                sweeper.join(_CLOSING_S)


class _Sweeper(threading.Thread):
    def __init__(self, options: Options, transport: httpx.BaseTransport | None) -> None:
        super().__init__(name="gpujobs-scratch", daemon=True)
        self.garbage: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.alive: weakref.WeakKeyDictionary[ScratchArray, Callable[[], object]] = weakref.WeakKeyDictionary()
        self.is_closing = False
        self._owns_transport = transport is None
        self._http = httpx.Client(**options.for_httpx(), transport=transport or DirectTransport())

    def run(self) -> None:
        for array_id in iter(self.garbage.get, None):
            try:
                self._http.delete(f"/arrays/{array_id}", timeout=_REQUEST_S)
            except httpx.TransportError:
                if self.is_closing:
                    break
        if self._owns_transport:
            self._http.close()


class OnLoop(httpx.BaseTransport):
    """Lends the sweeper a transport that needs an event loop. It never waits: the loop may be waiting for it."""

    def __init__(self, session: AsyncSession) -> None:
        self._session = session
        self._sending: set[Future[None]] = set()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if not ((loop := self._session.loop) and loop.is_running()):
            raise httpx.ConnectError("the client's event loop has stopped")
        self._sending.add(sending := asyncio.run_coroutine_threadsafe(self._send(request), loop))
        sending.add_done_callback(self._sending.discard)
        return httpx.Response(202)

    async def drain(self) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, self._sending.copy()))

    async def _send(self, request: httpx.Request) -> None:
        with contextlib.suppress(httpx.TransportError):
            await self._session.http.send(request)
