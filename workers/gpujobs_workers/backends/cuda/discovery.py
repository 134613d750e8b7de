"""Finding CUDA devices, without creating a context on any."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import cupy
from cuda.bindings import driver

from gpujobs.core.dtypes import NUMPY
from gpujobs_kernels.ops.dispatch import GENERATED_OPS, LIBRARY_OPS
from gpujobs_workers.backends import Missing
from gpujobs_workers.backends.cuda import shared
from gpujobs_workers.devices.spec import DeviceSpec
from gpujobs_workers.runtime.models.probe import why_no_models

runtime = cupy.cuda.runtime


def find_devices() -> list[DeviceSpec]:
    try:
        ordinals = range(runtime.getDeviceCount())
        with ThreadPoolExecutor() as threads:
            return list(map(_describe, ordinals, threads.map(why_no_models, ordinals)))
    except runtime.CUDARuntimeError as error:
        hint = "check nvidia-smi and CUDA_VISIBLE_DEVICES; a driver older than 580 needs the extra cuda12, not cuda13"
        raise Missing(str(error), hint) from None


def find_ordinals() -> dict[str, int]:
    """By UUID, which unlike an ordinal does not depend on the environment."""
    return {_uuid(ordinal): ordinal for ordinal in range(runtime.getDeviceCount())}


def _uuid(ordinal: int) -> str:
    # CuPy's own copy of it stops at the first zero byte.
    _, device = driver.cuDeviceGet(ordinal)
    _, found = driver.cuDeviceGetUuid(device)
    return str(uuid.UUID(bytes=bytes(found.bytes)))


def _describe(ordinal: int, no_models: str | None) -> DeviceSpec:
    properties = runtime.getDeviceProperties(ordinal)
    return DeviceSpec(
        backend="cuda",
        identity=_uuid(ordinal),
        type="gpu",
        name=properties["name"].decode(),
        uuid=_uuid(ordinal),
        runtime_version=f"CUDA {_version(runtime.runtimeGetVersion())}, CuPy {cupy.__version__}",
        total_bytes=properties["totalGlobalMem"],
        ops=GENERATED_OPS | LIBRARY_OPS | (set() if no_models else {"onnx"}),
        no_models=no_models,
        dtypes=frozenset(NUMPY),
        languages=frozenset({"cuda", "ptx"}),
        shares_memory=shared.is_supported(ordinal),
        properties={
            "compute_capability": f"{properties['major']}.{properties['minor']}",
            "multiprocessors": properties["multiProcessorCount"],
            "driver_cuda_version": _version(runtime.driverGetVersion()),
            "max_shared_bytes": properties["sharedMemPerBlockOptin"],
            "max_block": properties["maxThreadsPerBlock"],
            "max_grid": list(properties["maxGridSize"]),
            "warp_size": properties["warpSize"],
            "l2_cache_bytes": properties["l2CacheSize"],
        },
    )


def _version(packed: int) -> str:
    return f"{packed // 1000}.{packed % 1000 // 10}"
