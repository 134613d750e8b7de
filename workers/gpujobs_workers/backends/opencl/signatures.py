"""Reads the signatures of a built OpenCL program's kernels."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from msgspec.structs import replace

from gpujobs.core.errors import BuildFailed
from gpujobs.core.programs import KernelInfo, Parameter
from gpujobs_workers.backends.opencl.discovery import has_float64
from gpujobs_workers.runtime.programs import element_type, value_bytes

BuildWith = Callable[[str], Any]
"""A function that rebuilds the program with some code appended, which the program's macros do not affect."""

_SCALARS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float")
_LANES = ("", 2, 3, 4, 8, 16)
_BUILT_IN = {f"{scalar}{lanes}" for scalar in (*_SCALARS, "half", "double") for lanes in _LANES}
_OPAQUE = ("sampler_t", "queue_t")


def read_kernels(context: Any, built: Any, build_with: BuildWith) -> list[KernelInfo]:
    if not built.get_info(cl.program_info.NUM_KERNELS):  # NVIDIA's driver crashes if it is asked for the names of none.
        return []
    signatures = {}
    for name in built.get_info(cl.program_info.KERNEL_NAMES).split(";"):
        kernel = cl.Kernel(built, name)
        signatures[name] = [_parameter(kernel, index) for index in range(kernel.num_args)]
    parameters = {parameter for signature in signatures.values() for parameter in signature}
    unknown = [p for p in parameters if p.dtype is None and p.kind != "opaque" and p.type != "void*"]
    resolved = _resolve(context, unknown, build_with) if unknown else {}
    return [
        KernelInfo(name, name, tuple(resolved.get(parameter, parameter) for parameter in signature))
        for name, signature in signatures.items()
    ]


def _parameter(kernel: Any, index: int) -> Parameter:
    info = cl.kernel_arg_info
    name = kernel.get_arg_info(index, info.NAME)
    c_type = kernel.get_arg_info(index, info.TYPE_NAME).rstrip("\0")
    if c_type.endswith("*"):
        is_local = kernel.get_arg_info(index, info.ADDRESS_QUALIFIER) == cl.kernel_arg_address_qualifier.LOCAL
        is_const = kernel.get_arg_info(index, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
        parameter = Parameter(name, c_type, "local" if is_local else "pointer", None, is_const=bool(is_const))
    elif c_type in _BUILT_IN:
        parameter = Parameter(name, c_type, "value", None)
    else:
        is_image = kernel.get_arg_info(index, info.ACCESS_QUALIFIER) != cl.kernel_arg_access_qualifier.NONE
        parameter = Parameter(name, c_type, "opaque" if is_image or c_type in _OPAQUE else "value", None)
    element = _element(parameter)
    return _typed(parameter, element) if element in _BUILT_IN else parameter


def _element(parameter: Parameter) -> str:
    """Name the type of a value, or the type that a pointer points to. Rows count as their elements."""
    return re.sub(r"\b(const|volatile|__global|__local|__constant)\b|\[\d*\]|\(\*\)|\*$", "", parameter.type).strip()


def _typed(parameter: Parameter, c_type: str, nbytes: int | None = None) -> Parameter:
    dtype, lanes = element_type(c_type)
    nbytes = nbytes or value_bytes(dtype, lanes)
    if parameter.kind == "value":
        return replace(parameter, dtype=dtype, lanes=lanes, nbytes=nbytes)
    return replace(parameter, dtype=dtype, lanes=lanes, element_bytes=nbytes)


def _resolve(context: Any, unknown: Sequence[Parameter], build_with: BuildWith) -> dict[Parameter, Parameter]:
    """Drivers give a typedef's name and no more, so a kernel asks the compiler which type it is, and how large."""
    scalars = (*_SCALARS, "double") if has_float64(context.devices[0]) else _SCALARS
    known = [*(f"{scalar}{lanes}" for scalar in scalars for lanes in _LANES), "signed char", "half"]
    for sizes_pointees in (True, False):  # A struct that is only declared has no size, which fails the build.
        questions = []
        for parameter in unknown:
            c_type = _element(parameter)
            tests = (f"__builtin_types_compatible_p({c_type}, {other}) ? {i} : " for i, other in enumerate(known))
            questions.append(f"{''.join(tests)}-1")
            questions.append(f"sizeof({c_type})" if sizes_pointees or parameter.kind == "value" else "0")
        try:
            answers = _evaluate(context, questions, build_with)
        except BuildFailed:
            continue
        return {
            parameter: _typed(parameter, known[which] if 0 <= which < len(known) else "", nbytes)
            for parameter, which, nbytes in zip(unknown, answers[::2], answers[1::2], strict=True)
        }
    return {}  # The compiler is not Clang.


def _evaluate(context: Any, expressions: Sequence[str], build_with: BuildWith) -> list[int]:
    body = "".join(f"gpujobs_answers[{i}] = {expression};\n" for i, expression in enumerate(expressions))
    built = build_with(f"__kernel void gpujobs_ask(__global int* gpujobs_answers) {{\n{body}}}\n")
    queue = cl.CommandQueue(context)
    answers = np.empty(len(expressions), np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, answers.nbytes)
    cl.Kernel(built, "gpujobs_ask")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, answers, buffer)
    return list(map(int, answers))
