"""These classes hold an array's bytes on the host.

Bytes never change once they are written, so rows can be added while workers read the others. The methods that write
block, and belong in a thread.
"""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.core.dtypes import Array
from gpujobs.core.graph import TensorType
from gpujobs.core.wire.npy import MAGIC
from gpujobs_workers.ipc.framing import INLINE_BYTES
from gpujobs_workers.memory import disk
from gpujobs_workers.memory.buffers import Block, Handle, Mapped, Window, making_memfd, seal_size
from gpujobs_workers.memory.files import File

_HEADER_BYTES = 1024
"""A header of this size has room for any shape, so the data never moves, and it is aligned for any device."""
_PIECE_BYTES = 4 << 20


class Small(Handle):
    """Holds an array that is too small to be worth a descriptor."""

    capacity = INLINE_BYTES

    def __init__(self) -> None:
        super().__init__(None)
        self._data = b""

    def block(self, start: int, end: int) -> Block:
        return self._data[start:end]

    def write(self, start: int, values: Array, whole: TensorType) -> None:
        self._data = self._data[:start] + values.tobytes()


class InMemory(Mapped):
    """Holds an array in a sealed memfd, which only the front end's own mapping can write to.

    The room for more rows takes no memory until it is used.
    """

    def __init__(self, nbytes: int) -> None:
        self.capacity = 4 * nbytes + (16 << 20)
        with making_memfd("array") as fd:
            os.ftruncate(fd, self.capacity)
            super().__init__(fd)
            seal_size(fd, and_writes=True)

    def block(self, start: int, end: int) -> Block:
        return Window(self, start, end - start)

    def write(self, start: int, values: Array, whole: TensorType) -> None:
        np.copyto(np.frombuffer(self.whole, _native_dtype(values), values.size, start).reshape(values.shape), values)


class OnDisk(File):
    """Holds an array in a plain .npy file. Linux keeps the parts that are in use in memory."""

    capacity = 2**63
    is_synced = False

    @classmethod
    def new(cls, directory: Path) -> "OnDisk":
        return cls(directory / f"{secrets.token_hex(12)}.npy")

    def block(self, start: int, end: int) -> Block:
        fd = self.open(_HEADER_BYTES + end)
        if end <= INLINE_BYTES:
            return os.pread(fd, end - start, _HEADER_BYTES + start)
        return Window(self, _HEADER_BYTES + start, end - start)

    def write(self, start: int, values: Array, whole: TensorType) -> None:
        """Write the values from byte `start` on. The header is brought up to date only once they are there."""
        disk.require_space(self.path.parent, values.nbytes)
        if start and (not self.path.exists() or self.path.stat().st_size < _HEADER_BYTES + start):
            raise self._lost("is missing or cut short")  # Writing past its end would fill the gap with zeros.
        self.is_synced = False
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(_HEADER_BYTES + start)
            for piece in _pieces(values):
                file.write(np.ascontiguousarray(piece, _native_dtype(piece)).reshape(-1).view("u1").data)
            file.truncate()
            file.seek(0)
            file.write(_header(whole))

    def sync(self) -> None:
        try:
            disk.sync(self.path, self.path.parent)
        except FileNotFoundError:
            raise self._lost("is missing") from None
        self.is_synced = True

    def holds(self, whole: TensorType) -> bool:
        return self.path.exists() and self.path.stat().st_size >= _HEADER_BYTES + whole.nbytes

    def has_more_than(self, whole: TensorType) -> bool:
        return self.path.exists() and self.path.stat().st_size > _HEADER_BYTES + whole.nbytes

    def cut_back(self, whole: TensorType) -> None:
        """Undo an append that failed or was interrupted. The header goes first, so a crash here is found again."""
        if self.has_more_than(whole):
            with self.path.open("r+b") as file:
                file.write(_header(whole))
                file.truncate(_HEADER_BYTES + whole.nbytes)


HostCopy = Small | InMemory | OnDisk


def _native_dtype(values: Array) -> np.dtype[Any]:
    return values.dtype if values.dtype.isnative else values.dtype.newbyteorder()


def _pieces(values: Array) -> Iterator[Array]:
    """Split the values, in order, into views that are either ready to be written or small enough to be copied."""
    if values.nbytes <= _PIECE_BYTES or (values.flags.c_contiguous and values.dtype.isnative):
        yield values
    elif rows := _PIECE_BYTES // (values.nbytes // len(values)):
        for start in range(0, len(values), rows):
            yield values[start : start + rows]
    else:
        for row in values:
            yield from _pieces(row)


def _header(whole: TensorType) -> bytes:
    descr = "<V2" if whole.dtype == "bfloat16" else np.dtype(whole.dtype).str
    text = repr({"descr": descr, "fortran_order": False, "shape": whole.shape}).ljust(_HEADER_BYTES - 11) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
