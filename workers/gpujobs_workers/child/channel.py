"""A worker's end of its socket, and the shared buffers that arrive over it."""

import mmap
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from gpujobs_workers.buffers import new_memfd
from gpujobs_workers.messages import INLINE_BYTES, LENGTH, Call, Forget, Reply, Request, Result, Shared, frame

Pin = Callable[[memoryview], Callable[[], None] | None]
"""Prepares memory for a device's transfers, and returns what undoes that."""

_MOST_FDS = 253


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.pin: Pin = lambda _: None
        self._socket = connection
        self._decoder = msgspec.msgpack.Decoder(Call | Forget)
        self._landing = memoryview(bytearray(4 * INLINE_BYTES))
        self._received = bytearray()
        self._fds: deque[int] = deque()
        self._mapped: dict[int, tuple[memoryview, Callable[[], None] | None]] = {}

    def receive(self) -> tuple[Request, list[memoryview]] | None:
        """The next call, or None when the front end has gone."""
        for message in self._messages():
            if isinstance(message, Call):
                return message.request, [self._open(block) for block in message.blocks]
            for buffer_id in message.ids:
                self._unmap(buffer_id)
        return None

    def reply(self, result: Result, data: bytes | bytearray = b"") -> None:
        if len(data) <= INLINE_BYTES:
            self._socket.sendall(frame(Reply(result, bytes(data))))
            return
        with os.fdopen(new_memfd("reply"), "wb") as file:
            file.write(data)
            file.flush()
            framed = frame(Reply(result, b""))
            sent = socket.send_fds(self._socket, [framed], [file.fileno()])
            self._socket.sendall(framed[sent:])

    def _messages(self) -> Iterator[Call | Forget]:
        while self._fill(LENGTH.size) and self._fill(end := LENGTH.size + LENGTH.unpack_from(self._received)[0]):
            message = self._decoder.decode(self._received[LENGTH.size : end])
            del self._received[:end]
            yield message

    def _fill(self, size: int) -> bool:
        while len(self._received) < size:
            room = socket.CMSG_SPACE(4 * _MOST_FDS)
            count, ancillary, _, _ = self._socket.recvmsg_into([self._landing], room, socket.MSG_CMSG_CLOEXEC)
            if not count:
                return False
            self._received += self._landing[:count]
            for _, _, descriptors in ancillary:
                self._fds.extend(memoryview(descriptors).cast("i"))
        return True

    def _open(self, block: bytes | Shared) -> memoryview:
        if isinstance(block, bytes):
            return memoryview(block)
        if block.id not in self._mapped:
            fd = self._fds.popleft()
            whole = memoryview(mmap.mmap(fd, 0))
            os.close(fd)
            self._mapped[block.id] = whole, self.pin(whole) if block.reused else None
        return self._mapped[block.id][0][: block.size]

    def _unmap(self, buffer_id: int) -> None:
        _whole, unpin = self._mapped.pop(buffer_id)
        if unpin:
            unpin()
