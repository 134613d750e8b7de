"""Each backend is a module or package that is imported only by the workers that use it.

A backend has `discover()`, which yields its devices and may then raise `Missing`, and `open_engine(device)`.
"""

import importlib

from gpujobs.core.records import Unavailable
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.ipc.messages import Discovered
from gpujobs_workers.runtime.engine import Engine

_INSTALL = {
    "cuda": "with an NVIDIA driver, install the extra cuda13 or cuda12 to match it: pip install '.[cuda13]'",
    "opencl": "install the extra opencl, or pocl to get a CPU device with it: pip install '.[pocl]'",
    "onnx": "install the extra onnx: pip install '.[onnx]'",
}


class Missing(Exception):
    def __init__(self, reason: str, hint: str) -> None:
        self.reason = reason
        self.hint = hint


def discover(backend: str) -> Discovered:
    devices: list[DeviceSpec] = []
    try:
        devices += importlib.import_module(f"{__name__}.{backend}").discover()
        return Discovered(devices, [])
    except Missing as missing:
        reason, hint = missing.reason, missing.hint
    except ImportError as error:
        reason, hint = str(error).strip(), _INSTALL[backend]
    return Discovered(devices, [Unavailable(backend=backend, reason=reason, hint=hint)])


def open_engine(device: DeviceSpec) -> Engine:
    engine: Engine = importlib.import_module(f"{__name__}.{device.backend}").open_engine(device)
    return engine
