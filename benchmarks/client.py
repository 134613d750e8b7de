"""The one lean HTTP client that every contender is measured with: a blocking socket and a reused buffer."""

import contextlib
import io
import mmap
import socket
import struct

import numpy as np

_TIMEOUT_S = 120


def npy(*arrays: np.ndarray) -> bytes:
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def request(target: str, body: bytes, method: str = "POST", **headers: str) -> bytes:
    fields = {"Host": "localhost", "Content-Length": len(body), **headers}
    head = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode() + body


class Client:
    def __init__(self, port: int, largest_answer: int = 1 << 20) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        for way in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # Python's own timeout costs a poll for each call.
            self._socket.setsockopt(socket.SOL_SOCKET, way, struct.pack("ll", _TIMEOUT_S, 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = mmap.mmap(-1, largest_answer + 4096, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            self._buffer.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(self._buffer, np.uint8).fill(1)  # The first touch is slow.
        self._view = memoryview(self._buffer)

    def close(self) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def exchange(self, prepared: bytes, *, may_fail: bool = False) -> memoryview:
        self.send(prepared)
        return self.receive(may_fail=may_fail)

    def send(self, prepared: bytes) -> None:
        self._socket.sendall(prepared)

    def receive(self, *, may_fail: bool = False) -> memoryview:
        """The answer's body, which is good until the next one."""
        filled = self._receive(0, 4096)
        while (blank := self._buffer.find(b"\r\n\r\n", 0, filled)) < 0:
            filled = self._receive(filled, 4096)
        head = self._buffer[:blank].lower()
        end = blank + 4 + int(head.partition(b"\ncontent-length:")[2].partition(b"\r")[0] or 0)
        while filled < end:
            filled = self._receive(filled, end)
        if head[9:10] != b"2" and not may_fail:
            raise RuntimeError(self._buffer[: min(end, 2000)].decode(errors="replace"))
        return self._view[blank + 4 : end]

    def _receive(self, start: int, end: int) -> int:
        if not (count := self._socket.recv_into(self._view[start:end])):
            raise ConnectionError("the server hung up")
        return start + count
