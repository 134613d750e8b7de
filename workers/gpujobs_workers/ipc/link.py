"""The front end's end of a worker's socket: whole messages and descriptors, without ever blocking."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from gpujobs_workers.ipc.framing import FDS_IN_MESSAGE, INLINE_BYTES, LENGTH, ReplyFrame, frame
from gpujobs_workers.ipc.messages import Message

_decoder = msgspec.msgpack.Decoder(ReplyFrame)


class Link:
    def __init__(
        self,
        connection: socket.socket,
        longest_reply: int,
        on_reply: Callable[[ReplyFrame, list[int]], None],
        on_end: Callable[[str | None, bool], None],
    ) -> None:
        """`on_reply` may raise `ValueError`. `on_end` gets a reply's fault, if any, and whether bytes went unread."""
        self._socket = connection
        self._longest_reply = longest_reply
        self._on_reply = on_reply
        self._on_end = on_end
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._received = bytearray()
        self._fds: list[int] = []
        self._landing = memoryview(bytearray(2 * INLINE_BYTES))
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._receive)

    def stop(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._unsent.clear()

    def close(self) -> None:
        self._socket.close()
        for fd in self._fds:
            os.close(fd)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        self._unsent.append((memoryview(frame(message)), fds))
        self._flush()
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._writable)

    def _writable(self) -> None:
        self._flush()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> None:
        try:
            while self._unsent:
                data, fds = self._unsent[0]
                sent = socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
                if sent < len(data):
                    self._unsent[0] = data[sent:], ()
                else:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self._on_end(None, True)

    def _receive(self) -> None:
        try:
            # Descriptors that there is no room for are closed by the kernel.
            room = 0 if self._fds else socket.CMSG_SPACE(4 * FDS_IN_MESSAGE)
            size, ancillary, _, _ = self._socket.recvmsg_into([self._landing], room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except ConnectionResetError:  # Linux's way of saying that the peer left data unread.
            self._on_end(None, True)
            return
        if not size:
            self._on_end(None, False)
            return
        for _, _, descriptors in ancillary:
            self._fds += memoryview(descriptors).cast("i")
        self._received += self._landing[:size]
        try:
            self._parse()
        except (ValueError, msgspec.DecodeError, OSError) as error:
            self._on_end(str(error), False)

    def _parse(self) -> None:
        if len(self._received) < LENGTH.size:
            return
        [length] = LENGTH.unpack_from(self._received)
        if length > self._longest_reply:
            raise ValueError(f"it claims to have {length:,} bytes")
        if len(self._received) >= LENGTH.size + length:
            received, self._received = self._received, bytearray()
            self._on_reply(_decoder.decode(memoryview(received)[LENGTH.size :]), self._fds)
            self._fds = []
