"""The front end's side of a worker's socket. It sends and receives whole messages and descriptors without blocking."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from gpujobs_workers.ipc.framing import FDS_IN_MESSAGE, INLINE_BYTES, LENGTH, SentReply

_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * FDS_IN_MESSAGE)

_decoder = msgspec.msgpack.Decoder(list[SentReply])


class Link:
    def __init__(
        self,
        connection: socket.socket,
        longest_reply: int,
        on_replies: Callable[[list[SentReply], list[int]], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        """`on_replies` may raise `ValueError`. `on_end` is told what was wrong with a reply, if anything was."""
        self._socket = connection
        self._longest_reply = longest_reply
        self._on_replies = on_replies
        self._on_end = on_end
        self._is_stopped = False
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
        self._is_stopped = True
        self._drop_unsent()

    def close(self) -> None:
        self._socket.close()
        _close_all(self._fds)

    def send(self, data: bytes, fds: Sequence[int] = ()) -> None:
        if self._is_stopped:
            return
        if not self._unsent:
            if (sent := self._try_to_send(data, fds)) == len(data):
                return
            self._loop.add_writer(self._socket.fileno(), self._flush)
            data, fds = data[sent:], () if sent else fds
        # The handles may be closed before the socket has room.
        self._unsent.append((memoryview(data), list(map(os.dup, fds))))

    def _try_to_send(self, data: bytes | memoryview, fds: Sequence[int]) -> int:
        try:
            return socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
        except BlockingIOError:
            return 0
        except ConnectionError:  # The worker has gone. Its last replies are still to be read, and then its end.
            return len(data)
        except OSError as error:
            self._on_end(f"it could not be sent its call: {error.strerror}")
            return len(data)

    def _flush(self) -> None:
        while self._unsent:
            data, fds = self._unsent.popleft()
            if not (sent := self._try_to_send(data, fds)):
                self._unsent.appendleft((data, fds))
                return
            _close_all(fds)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], ()))
        self._loop.remove_writer(self._socket.fileno())

    def _drop_unsent(self) -> None:
        while self._unsent:
            _close_all(self._unsent.pop()[1])

    def _receive(self) -> None:
        try:
            # Descriptors that there is no room for are closed by the kernel.
            room = 0 if self._fds else _ROOM_FOR_FDS
            size, ancillary, _, _ = self._socket.recvmsg_into([self._landing], room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except ConnectionResetError:
            size = 0
        if not size:
            self._on_end(None)
            return
        for _, _, descriptors in ancillary:
            self._fds += memoryview(descriptors).cast("i")
        self._received += self._landing[:size]
        try:
            self._parse()
        except (ValueError, msgspec.DecodeError, OSError) as error:
            self._on_end(f"it sent a reply that makes no sense: {error}")

    def _parse(self) -> None:
        received = self._received
        while len(received) >= LENGTH.size and not self._is_stopped:
            [length] = LENGTH.unpack_from(received)
            if length > self._longest_reply:
                raise ValueError(f"it claims to have {length:,} bytes")
            if len(received) < (end := LENGTH.size + length):
                return
            replies = _decoder.decode(received[LENGTH.size : end])
            del received[:end]
            # A call whose reply has descriptors is alone with its worker, so they belong to the only frame.
            self._on_replies(replies, self._fds)
            if self._fds:
                self._fds = []


def _close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
