"""Building OpenCL C, and reading a kernel's signature."""

import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyopencl as cl

from gpujobs._dtypes import ITEMSIZE
from gpujobs._errors import BuildFailed
from gpujobs._graph import Parameter, Program, Signature
from gpujobs_workers.backends.opencl.discovery import has_float64
from gpujobs_workers.backends.programs import build_failed, element_type, kernel_not_found

_SCALARS = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float"]


def build(context: Any, source: str, options: list[str], *, lines_added: int = 0) -> Any:
    program = cl.Program(context, source)
    try:
        return program.build(options)
    except cl.Error as error:
        if error.code == cl.status_code.OUT_OF_HOST_MEMORY:
            raise
        log = program.get_build_info(context.devices[0], cl.program_build_info.LOG).strip()
        log = log or f"error: {cl.status_code.to_string(error.code, '%d')} with the options {' '.join(options)}"
        # A driver compiles a temporary file, and names it in the log.
        log = re.sub(rf"{re.escape(str(Path.cwd()))}[^\s:]*|<kernel>", "kernel.cl", log)
        raise build_failed(re.sub(r"(?<=kernel\.cl:)\d+", lambda line: str(int(line[0]) - lines_added), log)) from None


def build_program(context: Any, program: Program) -> tuple[Any, Signature]:
    source, options = f"{program.macros}{program.source}\n\n", list(program.options)
    # NVIDIA's driver ignores #line, so it is the log that is corrected for the macros.
    built = build(context, source, [*options, "-cl-kernel-arg-info"], lines_added=len(program.defines))
    # Asking NVIDIA's driver for the names of no kernels crashes it.
    has_kernels = built.get_info(cl.program_info.NUM_KERNELS)
    present = built.get_info(cl.program_info.KERNEL_NAMES).split(";") if has_kernels else []
    name = program.name or (present[0] if len(present) == 1 else None)
    if name is None or name not in present:
        raise kernel_not_found(name, present)
    kernel = cl.Kernel(built, name)
    parameters = [_parameter(kernel, index) for index in range(kernel.num_args)]
    return kernel, Signature(name, tuple(_resolve_typedefs(context, source, options, parameters)))


def _parameter(kernel: Any, index: int) -> Parameter:
    name = kernel.get_arg_info(index, cl.kernel_arg_info.NAME)
    c_type = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME).rstrip("\0")
    dtype, lanes = element_type(c_type.removesuffix("*"))
    if not c_type.endswith("*"):
        nbytes = ITEMSIZE[dtype] * (4 if lanes == 3 else lanes) if dtype else None
        return Parameter(name, c_type, "value", dtype, lanes, nbytes)
    is_local = kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER) == cl.kernel_arg_address_qualifier.LOCAL
    return Parameter(name, c_type, "local" if is_local else "pointer", dtype, lanes)


def _resolve_typedefs(context: Any, source: str, options: list[str], parameters: list[Parameter]) -> list[Parameter]:
    """Drivers give a typedef's name and no more, so the compiler is asked what it is, and how large, by a kernel."""
    unknown = [i for i, each in enumerate(parameters) if each.dtype is None and each.type != "void*"]
    if not unknown:
        return parameters
    scalars = [*_SCALARS, "double"] if has_float64(context.devices[0]) else _SCALARS
    known = [f"{scalar}{lanes}" for scalar in scalars for lanes in ("", 2, 3, 4, 8, 16)]
    answers: list[str] = []
    for each in (parameters[index] for index in unknown):
        c_type = each.type.removesuffix("*")
        tests = (f"__builtin_types_compatible_p({c_type}, {other}) ? {i} : " for i, other in enumerate(known))
        answers += f"{''.join(tests)}-1", f"sizeof({c_type})" if each.kind == "value" else "0"
    body = "".join(f"gpujobs_answers[{i}] = {answer};\n" for i, answer in enumerate(answers))
    try:
        built = build(context, f"{source}kernel void gpujobs_ask(global int* gpujobs_answers) {{\n{body}}}", options)
    except BuildFailed:
        return parameters  # The compiler is not Clang, or a type is opaque.
    queue, found = cl.CommandQueue(context), np.empty((len(unknown), 2), np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, found.nbytes)
    cl.Kernel(built, "gpujobs_ask")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, found, buffer)
    resolved = list(parameters)
    for index, (which, nbytes) in zip(unknown, found.tolist(), strict=True):
        dtype, lanes = element_type(known[which]) if 0 <= which < len(known) else (None, 1)
        resolved[index] = msgspec.structs.replace(parameters[index], dtype=dtype, lanes=lanes, nbytes=nbytes or None)
    return resolved
