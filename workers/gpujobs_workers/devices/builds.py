"""Built programs. The front end keeps them, so that they outlast the worker that built them, and the service."""

import asyncio
import contextlib
import functools
import hashlib
import os
import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from cachetools import LRUCache

import gpujobs
from gpujobs.core.errors import QueueFull
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import BuildRef, Built
from gpujobs_workers.memory import disk
from gpujobs_workers.memory.buffers import Handle, Window, making_memfd, seal_size

_KEY = re.compile(r"[0-9a-f]{32}")
_MEMORY_BYTES = 256 << 20
_LEAST_MEMORY_BYTES, _LEAST_FILE_BYTES = 1 << 20, 64 << 10
"""What any one counts for, which bounds how many there are."""


class Binary(Handle):
    """A program's code for one device, sealed. Workers are handed it as they would be an array."""

    def __init__(self, key: str, built: Built) -> None:
        with making_memfd("build") as fd:
            with os.fdopen(fd, "wb", closefd=False) as file:
                file.write(built.binary)
            seal_size(fd, and_writes=True)
        super().__init__(fd)
        self.contents = built.contents
        self.ref = BuildRef(key, built.contents.has_variables)
        self.block = Window(self, 0, len(built.binary))


class _Recent(LRUCache[str, Binary]):
    def popitem(self) -> tuple[str, Binary]:
        key, binary = super().popitem()
        binary.close()
        return key, binary


class Builds:
    def __init__(self, directory: Path, most_bytes: int) -> None:
        self._directory = directory
        self._most_bytes = most_bytes
        self._recent = _Recent(_MEMORY_BYTES, lambda binary: max(len(binary.block), _LEAST_MEMORY_BYTES))
        self._disk = ThreadPoolExecutor(1, "gpujobs-builds")
        self._disk.submit(self._prune)

    async def find(self, key: str) -> Binary | None:
        if key in self._recent:
            return self._recent[key]
        built = await asyncio.wrap_future(self._disk.submit(self._read, key))
        return self._remember(key, built) if built else None

    async def add(self, key: str, built: Built) -> Binary:
        written = self._disk.submit(self._write, key, built)
        self._disk.submit(self._prune)
        await asyncio.wrap_future(written)
        return self._remember(key, built)

    def _remember(self, key: str, built: Built) -> Binary:
        if key not in self._recent:
            try:
                self._recent[key] = Binary(key, built)
            except OSError as error:
                raise QueueFull(f"the service cannot hold another program just now: {error.strerror}") from None
        return self._recent[key]

    def _read(self, key: str) -> Built | None:
        """A file that was cut short, or that another version wrote, is as good as absent."""
        with contextlib.suppress(OSError, zlib.error, msgspec.DecodeError):
            os.utime(self._directory / key)
            return msgspec.msgpack.decode(zlib.decompress((self._directory / key).read_bytes()), type=Built)
        return None

    def _write(self, key: str, built: Built) -> None:
        with contextlib.suppress(OSError):  # A full disk only costs a second build.
            disk.require_space(self._directory, len(built.binary))
            (self._directory / key).write_bytes(zlib.compress(msgspec.msgpack.encode(built), 1))

    def _prune(self) -> None:
        room = self._most_bytes
        files = {file: file.stat() for file in self._directory.iterdir() if _KEY.fullmatch(file.name)}
        for file in sorted(files, key=lambda file: -files[file].st_mtime_ns):
            if (room := room - max(files[file].st_size, _LEAST_FILE_BYTES)) < 0:
                file.unlink()


def toolchain(device: DeviceSpec) -> str:
    """What decides a build besides its program. Equal cards share theirs."""
    return repr((gpujobs.__version__, device.backend, device.name, device.runtime_version, device.properties))


@functools.lru_cache(maxsize=1024)
def build_key(owner: str, toolchain: str, program_id: str, names: Sequence[str]) -> str:
    """Owners share nothing: a build comes from a worker that has run its owner's code."""
    return hashlib.sha256(repr((owner, toolchain, program_id, names)).encode()).hexdigest()[:32]
