"""The outcome of a call through NVIDIA's bindings, which return a status and then their results."""

from typing import Any

from cuda.bindings import driver

from gpujobs.core.errors import WorkerLost


def checked(result: tuple[Any, ...]) -> Any:
    """Return the last of the results."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    if result[0]:
        raise WorkerLost(f"the CUDA driver failed: {result[0].name}")
    return result[-1]
