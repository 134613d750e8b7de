"""Every device of every OpenCL platform, through PyOpenCL."""

import os

# Compiled kernels are cached in memory, within a bound. These caches on disk have none.
os.environ.update(PYOPENCL_NO_CACHE="1", POCL_KERNEL_CACHE="0", CUDA_CACHE_DISABLE="1")

from gpujobs_workers.backends.opencl.discovery import discover
from gpujobs_workers.backends.opencl.engine import OpenclEngine as open_engine

__all__ = ["discover", "open_engine"]
