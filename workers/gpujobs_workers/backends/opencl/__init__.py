"""The backend for every OpenCL platform's devices. PyOpenCL is imported late, once its environment is set."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.runtime.engine import Engine


def discover() -> Iterator[DeviceSpec]:
    _set_environment()
    from gpujobs_workers.backends.opencl import discovery

    return discovery.discover()


def open_engine(device: DeviceSpec) -> Engine:
    _set_environment()
    from gpujobs_workers.backends.opencl.engine import OpenclEngine

    return OpenclEngine(device)


def _set_environment() -> None:
    # The service caches builds within a limit. The drivers' own caches have none, so they are turned off.
    os.environ.update(PYOPENCL_NO_CACHE="1", POCL_KERNEL_CACHE="0", CUDA_CACHE_DISABLE="1")

    # The extra `spirv` brings Intel's runtime, whose wheel does not tell the loader where it is. The loader reads one
    # folder of vendors, so the system's are copied in beside it, unless the operator has chosen a folder.
    intel = Path(sys.prefix, "lib", "libintelocl.so")
    if intel.exists() and not any(map(os.environ.get, ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"))):
        folder = Path("vendors").absolute()
        folder.mkdir()
        for vendor in Path("/etc/OpenCL/vendors").glob("*.icd"):
            with contextlib.suppress(OSError):  # The loader would pass over it too.
                shutil.copyfile(vendor, folder / vendor.name)
        (folder / "intel-from-pip.icd").write_text(str(intel))
        os.environ["OCL_ICD_VENDORS"] = str(folder)
