"""The ops that CuPy has libraries for: Thrust, cuFFT, cuSOLVER, and the complex elementary functions."""

from collections.abc import Sequence
from typing import Any

import cupy
import cupyx
from cupy_backends.cuda.libs import nvrtc

from gpujobs.core.elementwise import ELEMENTWISE
from gpujobs.core.errors import RunFailed
from gpujobs.core.graph import TensorType
from gpujobs_kernels.instructions import LibraryCall
from gpujobs_workers.backends.cuda import fourier, small_systems
from gpujobs_workers.runtime.library import call_library

_FFT_PLAN_BYTES = 256 << 20

_compile_program = nvrtc.compileProgram


def _compile_keeping_subnormals(program: int, options: Sequence[str]) -> None:
    _compile_program(program, [option for option in options if option != "-ftz=true"])


# CuPy compiles all of its kernels to flush float32 subnormals to zero, and has no setting for that. Its cache of
# kernels is in the worker's own home folder, so no other program's kernels are mixed with these.
nvrtc.compileProgram = _compile_keeping_subnormals


def call(instruction: LibraryCall, addresses: Sequence[int]) -> None:
    arrays = list(map(_array, instruction.types, addresses))
    count = instruction.result_count
    outs, inputs = arrays[:count], arrays[count:]
    op, params = instruction.op, instruction.params
    try:
        if op in ELEMENTWISE:
            getattr(cupy, op)(*inputs, out=outs[0])
        elif op == "solve" and small_systems.suits(inputs[0], inputs[1], outs[0]):
            small_systems.solve(inputs[0], inputs[1], outs[0], instruction.step)
        elif op in fourier.OPS and fourier.suits(inputs[0], params["points"], params["axes"]):
            fourier.transform(op, inputs[0], outs[0], **params)
        else:
            for out, result in zip(outs, _compute(instruction, inputs), strict=True):
                cupy.copyto(out, result, casting="unsafe")
    finally:
        if cupy.fft.config.get_plan_cache().get_curr_memsize() > _FFT_PLAN_BYTES:
            cupy.fft.config.clear_plan_cache()


def _compute(instruction: LibraryCall, inputs: Sequence[Any]) -> list[Any]:
    if instruction.op == "argsort":  # Only a long vector of unsigned integers comes here.
        return [cupy.argsort(inputs[0], kind="stable")]
    types = instruction.types[: instruction.result_count]
    try:
        with cupyx.errstate(linalg="raise"):
            return call_library(cupy, instruction.op, inputs, instruction.params, types)
    except RunFailed as error:
        error.step = instruction.step
        raise


def _array(tensor: TensorType, address: int) -> Any:
    memory = cupy.cuda.UnownedMemory(address, tensor.nbytes, None, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(tensor.shape, tensor.dtype, cupy.cuda.MemoryPointer(memory, 0))
