"""The backend for NVIDIA GPUs. CuPy is imported lazily, so that `compiler` can be used where there is no GPU."""

import ctypes
from collections.abc import Iterator

from gpujobs_workers.backends import Missing
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.runtime.engine import Engine


def discover() -> Iterator[DeviceSpec]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Missing(
            "no NVIDIA driver: libcuda.so.1 was not found",
            "if this machine has an NVIDIA GPU, install its driver; in a container, pass the GPU in with --gpus all",
        ) from None
    from gpujobs_workers.backends.cuda.discovery import find_devices

    return find_devices()


def open_engine(device: DeviceSpec) -> Engine:
    from gpujobs_workers.backends.cuda.engine import CudaEngine

    return CudaEngine(device)
