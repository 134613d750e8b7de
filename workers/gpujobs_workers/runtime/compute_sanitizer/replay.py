"""Makes a user's launch under compute-sanitizer, and then one with a planted bug, which the tool has to report.

It calls the driver through ctypes, since importing CuPy would take longer than all the rest. The launch comes on
standard input, and the replay ends when that does. Its own lines on standard error start with `@`.
"""

import ctypes
import json
import marshal
import os
import sys
import threading
import uuid
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gpujobs_workers.runtime.confinement import Confinement

CANARIES = Path(__file__).with_name("canaries.ptx")
CANARY_PREFIX = "gpujobs_canary_"

_CANARY_BYTES = 512
_CANARY_THREADS = 64
_TENSOR_MAP_BYTES = 128


class _Attribute(ctypes.Structure):
    """A `CUlaunchAttribute`."""

    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    """A `CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


class Replay:
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def open(self, card: str, check: str) -> None:
        """Make a context and a first launch, so that the tool and the driver have done all of their setting up."""
        self._call("cuInit", 0)
        context = self._make(c_void_p, "cuDevicePrimaryCtxRetain", self._device(card))
        self._call("cuCtxSetCurrent", context)
        self._canary = self._function(self._load(CANARIES.read_bytes()), CANARY_PREFIX + check)
        self._canary_buffer = self._buffer(bytes(_CANARY_BYTES))
        self._buffer(bytes(_CANARY_BYTES))  # Were there no padding, this would hide the canary's overrun.
        self._launch_canary(1)
        self._call("cuCtxSynchronize")

    def run(self, launch: dict[str, Any]) -> None:
        """`launch` is as `backends.cuda.sanitizer.describe` gives it."""
        module = self._load(launch["cubin"])
        kernel = self._function(module, launch["symbol"])
        for attribute, value in launch["function_attributes"].items():
            self._call("cuFuncSetAttribute", kernel, attribute, value)
        for symbol, contents in launch["constants"].items():
            address, nbytes = c_uint64(), c_size_t()
            self._call("cuModuleGetGlobal_v2", byref(address), byref(nbytes), module, symbol.encode())
            self._call("cuMemcpyHtoD_v2", address, contents.ljust(nbytes.value, b"\0"), nbytes)
        values = {}
        for position, contents in launch["buffers"].items():
            address = self._buffer(contents)
            _say(f"@buffer {position} {address.value}")
            tiling = launch["tensor_maps"].get(position)
            values[position] = self._tensor_map(address, *tiling) if tiling else bytes(address)
        parameters = [values[each] if isinstance(each, int) else each for each in launch["parameters"]]
        self._launch(kernel, parameters, launch["grid"], launch["block"], launch["shared_bytes"], launch["attributes"])
        self._call("cuCtxSynchronize")
        _say("@finished")
        self._launch_canary(_CANARY_THREADS)
        self._driver.cuCtxSynchronize()  # This fails if the tool has stopped the canary.

    def _device(self, card: str) -> c_int:
        for ordinal in range(self._make(c_int, "cuDeviceGetCount").value):
            device: c_int = self._make(c_int, "cuDeviceGet", ordinal)
            if bytes(self._make(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", device)) == uuid.UUID(card).bytes:
                return device
        raise OSError("the driver no longer lists the card")

    def _load(self, image: bytes) -> Any:
        return self._make(c_void_p, "cuModuleLoadData", image)

    def _function(self, module: c_void_p, symbol: str) -> Any:
        return self._make(c_void_p, "cuModuleGetFunction", module, symbol.encode())

    def _buffer(self, contents: bytes) -> Any:
        contents = contents or b"\0"  # A buffer cannot be empty.
        address = self._make(c_uint64, "cuMemAlloc_v2", c_size_t(len(contents)))
        self._call("cuMemcpyHtoD_v2", address, contents, c_size_t(len(contents)))
        return address

    def _tensor_map(self, address: c_uint64, dtype: int, rank: int, *rest: int | bytes) -> bytes:
        room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        start = -ctypes.addressof(room) % _TENSOR_MAP_BYTES
        self._call("cuTensorMapEncodeTiled", byref(room, start), dtype, rank, address, *rest)
        return room.raw[start : start + _TENSOR_MAP_BYTES]

    def _launch_canary(self, threads: int) -> None:
        self._launch(self._canary, [bytes(self._canary_buffer)], (1, 1, 1), (threads, 1, 1), 0, [])

    def _launch(
        self,
        kernel: c_void_p,
        parameters: Sequence[bytes],
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared_bytes: int,
        attributes: Sequence[tuple[int, tuple[int, ...]]],
    ) -> None:
        listed = (_Attribute * len(attributes))(*(_Attribute(kind, 0, value) for kind, value in attributes))
        config = _Config(grid, block, shared_bytes, None, listed if attributes else None, len(attributes))
        self._call("cuLaunchKernelEx", byref(config), kernel, (c_char_p * len(parameters))(*parameters), None)

    def _make(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Call a function whose first parameter points to its result."""
        result = kind()
        self._call(function, byref(result), *arguments)
        return result

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise OSError(f"{function} gave {name.value.decode() if name.value else status}")


def _say(text: str) -> None:
    os.write(2, f"\n{text}\n".encode())


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


def main(check: str, card: str, driver_paths: list[str], allow_unconfined: bool) -> None:
    confinement = Confinement(driver_paths, allow_unconfined=allow_unconfined, emulates_renames=False)
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        raise OSError("it started a thread that Landlock does not bind")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What the kernel prints must not mix with the tool's report.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # A context with fewer queues is quicker to make.
    replay = Replay(ctypes.CDLL("libcuda.so.1"))
    replay.open(card, check)
    confinement.restrict_calls()
    if "seccomp" not in confinement.protections:
        raise OSError("its filter was not loaded")
    launch = marshal.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_input, daemon=True).start()
    replay.run(launch)


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except (OSError, EOFError) as error:
        _say(f"@failed {error}")
    os._exit(0)  # The driver would take its time to tidy up.
