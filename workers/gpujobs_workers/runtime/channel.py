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
    CallFrame,
    Forget,
    ReplyFrame,
    Shared,
    frame,
)
from gpujobs_workers.ipc.messages import Request, Result
from gpujobs_workers.memory.buffers import new_memfd
from gpujobs_workers.runtime.pages import isolated_file

Pin = Callable[[memoryview], Callable[[], None] | None]
"""Prepares memory for a device's transfers, and returns what undoes that."""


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
        self._decoder = msgspec.msgpack.Decoder(CallFrame | Adopt | Forget)
        self._landing = memoryview(bytearray(4 * INLINE_BYTES))
        self._received = bytearray()
        self._arrived: deque[int] = deque()
        self._views: dict[int, memoryview] = {}
        self._unpins: dict[int, Callable[[], None]] = {}

    def receive(self) -> tuple[Request, list[memoryview]] | None:
        """The next call, or None when the front end has gone."""
        while self._fill(LENGTH.size) and self._fill(end := LENGTH.size + LENGTH.unpack_from(self._received)[0]):
            message = self._decoder.decode(self._received[LENGTH.size : end])
            del self._received[:end]
            match message:
                case CallFrame():
                    return message.request, [self._open(block) for block in message.blocks]
                case Adopt():
                    self.descriptors |= {handle: self._arrived.popleft() for handle in message.ids}
                case Forget():
                    self._forget(message.ids)
        return None

    def reply(self, result: Result, data: bytes | bytearray = b"", fds: Sequence[int] = ()) -> None:
        """The descriptors are handed over, and closed here."""
        if is_large := len(data) > INLINE_BYTES:
            fds = [*fds, new_memfd("reply")]
            with os.fdopen(fds[-1], "wb", closefd=False) as file:
                file.write(data)
        framed = frame(ReplyFrame(result, None if is_large else bytes(data)))
        sent = socket.send_fds(self._socket, [framed], fds) if fds else 0
        if sent < len(framed):
            self._socket.sendall(memoryview(framed)[sent:])
        for fd in fds:
            os.close(fd)

    def _fill(self, size: int) -> bool:
        while len(self._received) < size:
            if self.polls:
                until = time.monotonic() + POLL_S
                while not self._poll.poll(0) and time.monotonic() < until:
                    os.sched_yield()
            room = socket.CMSG_SPACE(4 * FDS_IN_MESSAGE)
            count, ancillary, _, _ = self._socket.recvmsg_into([self._landing], room, socket.MSG_CMSG_CLOEXEC)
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

    def _forget(self, handles: Sequence[int]) -> None:
        self.on_forget(handles)
        for handle in handles:
            if handle in self._unpins:
                self._unpins.pop(handle)()
            self._views.pop(handle, None)
            if handle in self.descriptors:
                os.close(self.descriptors.pop(handle))
