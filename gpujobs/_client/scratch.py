"""Arrays on the service that live as long as a Python object does."""

import contextlib
import queue
import secrets
import threading
import weakref

import httpx

from gpujobs._client.session import Options
from gpujobs._client.transport import DirectTransport

_PATIENCE_S = 5


class Stored:
    """An array's id. If `Scratch` made it, the array goes when this does."""

    def __init__(self, array_id: str) -> None:
        self.id = array_id


class Scratch:
    """A collection can interrupt anything, even a request, so it only queues the id, and a thread does the deleting."""

    def __init__(self, options: Options, transport: httpx.BaseTransport | None) -> None:
        self._options = options
        self._transport = transport
        self._garbage: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._alive: weakref.WeakKeyDictionary[Stored, weakref.finalize[[str], Stored]] = weakref.WeakKeyDictionary()
        self._sweeper: threading.Thread | None = None
        self._starting = threading.Lock()

    def new(self) -> Stored:
        with self._starting:
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="gpujobs-scratch", daemon=True)
                self._sweeper.start()
        stored = Stored(f"scratch-{secrets.token_hex(8)}")
        self._alive[stored] = weakref.finalize(stored, self._garbage.put, stored.id)
        return stored

    def close(self) -> None:
        """Delete them all. Should the service be out of reach, they expire there in the end."""
        for finalizer in list(self._alive.values()):
            finalizer()
        self._garbage.put(None)
        if self._sweeper and self._sweeper is not threading.current_thread():
            self._sweeper.join(_PATIENCE_S)

    def _sweep(self) -> None:
        http = httpx.Client(**self._options.for_httpx(), transport=self._transport or DirectTransport())
        for array_id in iter(self._garbage.get, None):
            with contextlib.suppress(httpx.TransportError):
                http.delete(f"/arrays/{array_id}", timeout=_PATIENCE_S)
        if self._transport is None:
            http.close()
