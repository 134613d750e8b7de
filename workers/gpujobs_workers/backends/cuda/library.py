"""The ops that CuPy has libraries for: Thrust, cuFFT, cuSOLVER, and the complex elementary functions."""

from collections.abc import Sequence
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.libs import nvrtc

from gpujobs.core.errors import RunFailed
from gpujobs.core.graph import TensorType
from gpujobs_kernels.instructions import LibraryCall
from gpujobs_workers.runtime.library import LIBRARY

_FFT_PLAN_BYTES = 256 << 20

_compile_program = nvrtc.compileProgram


def _compile_keeping_subnormals(program: int, options: Sequence[str]) -> None:
    _compile_program(program, [option for option in options if option != "-ftz=true"])


# CuPy compiles all of its kernels to flush float32 subnormals to zero, and has no setting for that. Its cache of
# kernels is in the worker's own home folder, so no other program's kernels are mixed with these.
nvrtc.compileProgram = _compile_keeping_subnormals


def call(instruction: LibraryCall, addresses: Sequence[int]) -> None:
    out, *inputs = map(_array, instruction.types, addresses)
    if instruction.op not in LIBRARY:
        getattr(cupy, instruction.op)(*inputs, out=out)
        return
    if instruction.op in ("sort", "argsort") and inputs[0].dtype.kind == "f":
        # A radix sort goes by the bits, which would put a negative NaN first, and -0 before an earlier 0.
        [x] = inputs
        inputs = [cupy.where(x != x, x.dtype.type("nan"), x + 0 if instruction.op == "argsort" else x)]
    try:
        with cupyx.errstate(linalg="raise"):
            result = LIBRARY[instruction.op](cupy, instruction.types[0], *inputs, **instruction.params)
    except np.linalg.LinAlgError:
        raise RunFailed("solve: singular matrix", step=instruction.step) from None
    finally:
        if cupy.fft.config.get_plan_cache().get_curr_memsize() > _FFT_PLAN_BYTES:
            cupy.fft.config.clear_plan_cache()
    cupy.copyto(out, result, casting="unsafe")


def _array(tensor: TensorType, address: int) -> Any:
    memory = cupy.cuda.UnownedMemory(address, tensor.nbytes, None, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tensor.shape, tensor.dtype, cupy.cuda.MemoryPointer(memory, 0))
