"""A worker's end of its socket, and the descriptors that arrive over it."""

import mmap
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from gpujobs_workers.ipc.busy_polling import POLL_S
from gpujobs_workers.ipc.framing import (
    FDS_IN_MESSAGE,
    INLINE_BYTES,
    LENGTH,
    Adopt,
    Calls,
    Forget,
    SentReply,
    Shared,
    frame,
)
from gpujobs_workers.ipc.messages import Request, Result
from gpujobs_workers.memory.buffers import new_memfd
from gpujobs_workers.runtime.pages import isolated_file

Pin = Callable[[memoryview], Callable[[], None] | None]
"""A function that pins memory for a device's transfers, and returns a function that unpins it."""
ReceivedCall = tuple[int, Request, list[memoryview]]
"""A call's number, request and blocks."""

_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * FDS_IN_MESSAGE)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.pin: Pin = lambda _: None
        self.on_forget: Callable[[Sequence[int]], None] = lambda _: None
        self.polls = False
        self.is_exposed = False
        """Whether kernels can reach all of this process's memory. Buffers are then mapped for one call only."""
        self.descriptors: dict[int, int] = {}
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Calls | Adopt | Forget)
        self._landing = memoryview(bytearray(4 * INLINE_BYTES))
        self._received = bytearray()
        self._replies: list[SentReply] = []
        self._forgotten: list[int] = []
        self._arrived: deque[int] = deque()
        self._views: dict[int, memoryview] = {}
        self._unpins: dict[int, Callable[[], None]] = {}

    def receive(self) -> list[ReceivedCall]:
        """Wait for calls, and return all that have arrived. There are none once the front end has gone."""
        calls: list[ReceivedCall] = []
        received = self._received
        while not calls or (self._has_frame() and not self._forgotten):
            if self._forgotten:
                self._forget()
            if not (self._fill(LENGTH.size) and self._fill(end := LENGTH.size + LENGTH.unpack_from(received)[0])):
                break
            message = self._decoder.decode(received[LENGTH.size : end])
            del received[:end]
            if isinstance(message, Calls):
                calls += [(call.number, call.request, list(map(self._open, call.blocks))) for call in message.calls]
            elif isinstance(message, Adopt):
                self.descriptors |= {handle: self._arrived.popleft() for handle in message.ids}
            else:
                self._forgotten = message.ids
        return calls

    def add_reply(self, result: Result, data: bytes | bytearray = b"", fds: Sequence[int] = ()) -> None:
        """Queue a reply for the next `flush`. One with descriptors is sent at once, and they are closed here."""
        if is_large := len(data) > INLINE_BYTES:
            fds = [*fds, new_memfd("reply")]
            with os.fdopen(fds[-1], "wb", closefd=False) as file:
                file.write(data)
        self._replies.append(SentReply(result, None if is_large else data))  # type: ignore[arg-type]
        if fds:
            self.flush(fds)

    def reply(self, result: Result) -> None:
        self.add_reply(result)
        self.flush()

    def flush(self, fds: Sequence[int] = ()) -> None:
        if self._replies:
            framed = frame(self._replies)
            self._replies = []
            sent = socket.send_fds(self._socket, [framed], fds) if fds else 0
            if sent < len(framed):
                self._socket.sendall(memoryview(framed)[sent:])
            for fd in fds:
                os.close(fd)

    def _has_frame(self) -> bool:
        received = self._received
        return len(received) >= LENGTH.size and len(received) >= LENGTH.size + LENGTH.unpack_from(received)[0]

    def _fill(self, size: int) -> bool:
        while len(self._received) < size:
            if self.polls:
                until = time.monotonic() + POLL_S
                while not self._poll.poll(0) and time.monotonic() < until:
                    os.sched_yield()
            count, ancillary, _, _ = self._socket.recvmsg_into([self._landing], _ROOM_FOR_FDS, socket.MSG_CMSG_CLOEXEC)
            if not count:
                return False
            self._received += self._landing[:count]
            for _, _, descriptors in ancillary:
                self._arrived.extend(memoryview(descriptors).cast("i"))
        return True

    def _open(self, block: bytes | Shared) -> memoryview:
        if isinstance(block, bytes):
            return memoryview(block)
        end = block.start + block.size
        if self.is_exposed and block.writable:
            return self._map(block)[block.start : end]
        if len(self._views.get(block.id, b"")) < end:  # It is new, or an array's file that has been appended to.
            self._views[block.id] = self._map(block)
            if block.reused and (unpin := self.pin(self._views[block.id])):
                self._unpins[block.id] = unpin
        return self._views[block.id][block.start : end]

    def _map(self, block: Shared) -> memoryview:
        fd = self.descriptors[block.id]
        if self.is_exposed and not block.writable:
            return isolated_file(fd)
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if block.writable else mmap.ACCESS_READ))

    def _forget(self) -> None:
        handles, self._forgotten = self._forgotten, []
        self.on_forget(handles)
        for handle in handles:
            if handle in self._unpins:
                self._unpins.pop(handle)()
            self._views.pop(handle, None)
            if handle in self.descriptors:
                os.close(self.descriptors.pop(handle))
